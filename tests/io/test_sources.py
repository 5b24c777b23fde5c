import pytest

from d2agri import InputError
from d2agri.io.camera_source import CameraSource
from d2agri.io.sources import list_inputs


def create_empty_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_list_inputs_classifies_files_and_cameras(tmp_path):
    create_empty_files(tmp_path, ["a.JPG", "lot/b.png", "lot/c.mp4", "notes.txt", ".hidden.png", "__MACOSX/a.jpg"])

    actual = list_inputs([tmp_path, "camera:2"])

    assert actual.images == {"a.JPG": tmp_path / "a.JPG", "lot/b.png": tmp_path / "lot/b.png"}
    assert actual.videos == {"lot/c.mp4": tmp_path / "lot/c.mp4", "camera2": CameraSource("camera2", "camera:2", 2)}
    assert actual.skipped == {"notes.txt": tmp_path / "notes.txt"}
    assert actual.subdirectories == {"a.JPG": "", "lot/b.png": "lot", "lot/c.mp4": "lot"}


def test_list_inputs_skips_raw_file_only_if_it_has_a_converted_copy(tmp_path):
    create_empty_files(tmp_path, ["a.jpg", "a.nef", "b.nef"])

    actual = list_inputs([tmp_path])

    assert list(actual.images) == ["a.jpg", "b.nef"]
    assert list(actual.skipped) == ["a.nef"]


def test_list_inputs_rejects_directory_without_media(tmp_path):
    with pytest.raises(InputError, match="contains no file"):
        list_inputs([tmp_path])
