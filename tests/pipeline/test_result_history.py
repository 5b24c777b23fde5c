"""Inputs are identified by their content, and a run never deletes the one before it."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest

from d2agri import InputError
from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.io.images import write_image
from d2agri.pipeline.corrected_results import get_model_detections
from d2agri.pipeline.corrections import CorrectionStore, ImageCorrections, to_stored_objects
from d2agri.pipeline.journal import JOURNAL_FILENAME, read_journal
from d2agri.utils.output_protection import MANIFEST_FILENAME
from d2agri.utils.progress import Progress
from d2agri.workflows import inspection
from d2agri.workflows.runner import InspectionRun

STORED_RUNS_DIRECTORY = Path(__file__).parents[1] / "stored/results_format1"


def draw_objects(object_count):
    objects = [
        SyntheticObject("a", 30 + 48 * index, 60, 34, 20, 0, (230, 230, 230), "plain") for index in range(object_count)
    ]
    return draw_scene(objects, 128, 256)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def copy_directory(source, destination):
    """Copy as `cp -r` does, with new modification times."""
    return shutil.copytree(source, destination, copy_function=shutil.copyfile)


def keep_objects(output_directory, name, object_count):
    """Save a correction that keeps the first `object_count` objects of an image."""
    result = read_journal(output_directory)[1][name]
    objects = to_stored_objects(*get_model_detections(result))[:object_count]
    corrections = ImageCorrections(sha256=result.source_file.sha256, size=(128, 256), objects=objects)
    CorrectionStore.read(output_directory).save(name, corrections)


@pytest.fixture
def write_images(tmp_path):
    """Write images into `in`, from a mapping of name to object count. Equal counts give equal files."""

    def write(object_counts):
        for name, object_count in object_counts.items():
            write_image(tmp_path / "in" / name, draw_objects(object_count)[0])

    return write


@pytest.fixture
def run_predict(tmp_path, monkeypatch, make_threshold_predictor, read_output):
    """Run `predict`, by default from `in` into `out`, and return the `objects` of photos.csv by name."""
    monkeypatch.setattr(inspection, "load", Mock(return_value=make_threshold_predictor()))

    def run(input_name="in", output_name="out", **options):
        inspection.predict("grains", [tmp_path / input_name], tmp_path / output_name, **options)
        return {row["photo"]: row.get("objects") for row in read_output(tmp_path / output_name / "photos.csv")}

    return run


def test_predict_archives_each_run_with_its_corrections(run_predict, write_images, tmp_path, read_output):
    """The output directory is the input directory, so that any output could be taken for an input."""
    directory = tmp_path / "in"
    write_images({"a.png": 3})
    run_predict(output_name="in")
    keep_objects(directory, "a.png", 2)
    run_predict(output_name="in", resume=True)
    expected_files = read_files(directory)
    progress = Mock(Progress)

    (directory / "a.png").unlink()
    write_images({"b.png": 4})
    assert run_predict(output_name="in", progress=progress) == {"b.png": "4"}
    assert run_predict(output_name="in") == {"b.png": "4"}

    first_directory, second_directory = sorted(directory.glob("earlier_results/*"))
    assert any(str(first_directory) in call.args[0] for call in progress.log_message.call_args_list)
    actual_files = read_files(first_directory)
    for path in expected_files.keys() - {Path("a.png"), Path(MANIFEST_FILENAME)}:
        assert actual_files[path] == expected_files[path], path
    assert len(read_output(second_directory / "objects.csv")) == 4
    assert read_journal(second_directory)[1]["b.png"].source_file.find_path() == directory / "b.png"


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_predict_changes_nothing_if_no_input_is_readable(run_predict, write_images, tmp_path, name):
    write_images({"good.png": 3})
    run_predict()
    expected = read_files(tmp_path / "out")
    (tmp_path / name).write_bytes(b"truncated")

    with pytest.raises(InputError, match=rf"No input could be read \({name}: .*are unchanged"):
        run_predict(name)

    assert read_files(tmp_path / "out") == expected


def test_predict_does_not_archive_run_without_results(run_predict, write_images, tmp_path):
    (tmp_path / "a.png").write_bytes(b"truncated")
    run_predict("a.png")
    run_predict("a.png")
    write_images({"good.png": 3})

    assert run_predict() == {"good.png": "3"}
    assert not (tmp_path / "out/earlier_results").exists()


def test_predict_archives_recording_that_has_no_journal_entry(run_predict, write_images, tmp_path):
    write_images({"a.png": 3})
    run_predict()
    # What a camera run leaves if it is killed before its first object.
    (tmp_path / "out/overlays/camera0.mp4").write_text("frames")
    manifest_path = tmp_path / "out" / MANIFEST_FILENAME
    manifest = json.loads(manifest_path.read_text()) | {"in_progress": ["overlays/camera0.mp4"]}
    manifest_path.write_text(json.dumps(manifest))

    run_predict(resume=True)

    assert [path.read_text() for path in tmp_path.glob("out/earlier_results/*/overlays/*.mp4")] == ["frames"]


def test_resume_reuses_copied_directory_and_protects_edited_file(run_predict, write_images, tmp_path):
    write_images({"a.png": 3})
    run_predict()
    copy_directory(tmp_path / "out", tmp_path / "copy")
    table_path = copy_directory(tmp_path / "out", tmp_path / "edited") / "samples.csv"
    table_path.write_bytes(table_path.read_bytes().upper())
    progress = Mock(Progress)

    assert run_predict(output_name="copy", resume=True, progress=progress) == {"a.png": "3"}
    progress.update.assert_not_called()
    assert not (tmp_path / "copy/earlier_results").exists()
    with pytest.raises(InputError, match=r"samples\.csv would be overwritten"):
        run_predict(output_name="edited", resume=True)


def test_resume_accepts_copy_of_inputs_with_replaced_image(run_predict, write_images, tmp_path):
    write_images({"a.png": 3, "b.png": 5})
    run_predict()
    copy_directory(tmp_path / "in", tmp_path / "copy")
    write_image(tmp_path / "copy/a.png", draw_objects(2)[0])

    assert run_predict("copy", resume=True) == {"a.png": "2", "b.png": "5"}
    assert len(list(tmp_path.glob("out/earlier_results/*"))) == 1


def test_resume_follows_renamed_image_with_its_corrections(run_predict, write_images, tmp_path):
    write_images({"a.png": 3, "b.png": 5})
    run_predict()
    keep_objects(tmp_path / "out", "a.png", 2)
    (tmp_path / "in/sample").mkdir()
    (tmp_path / "in/a.png").rename(tmp_path / "in/sample/c.png")
    write_images({"a.png": 4})

    assert run_predict(resume=True) == {"a.png": "4", "b.png": "5", "sample/c.png": "2"}
    keep_objects(tmp_path / "out", "a.png", 1)
    assert run_predict(resume=True) == {"a.png": "1", "b.png": "5", "sample/c.png": "2"}

    (tmp_path / "in/sample/c.png").unlink()
    assert run_predict(resume=True) == {"a.png": "1", "b.png": "5", "sample/c.png": "2"}
    assert not (tmp_path / "out/earlier_results").exists()


def test_resume_keeps_deleted_scale_outlier_without_millimeters(run_predict, write_images, tmp_path, read_output):
    write_images({"a.png": 3, "b.png": 4})
    write_image(tmp_path / "in/large.png", np.kron(draw_objects(5)[0], np.ones((2, 2, 1), np.uint8)))
    run_predict(scale=FixedScale(1))
    expected = read_output(tmp_path / "out/photos.csv")[-1]
    (tmp_path / "in/large.png").unlink()

    for _ in range(2):
        run_predict(scale=FixedScale(1), resume=True)
        assert read_output(tmp_path / "out/photos.csv")[0] | {"frame": "3"} == expected
    assert (expected["objects"], expected["issue_codes"]) == ("5", "no_scale")


@pytest.mark.parametrize(("was_killed", "expected"), [(False, {"c.png"}), (True, {"a.png", "b.png", "c.png"})])
def test_predict_resume_emits_deferred_decisions_once(run_predict, write_images, tmp_path, was_killed, expected):
    """A resized image defers the decisions to the end of the run, which a killed run does not reach."""
    write_images({"a.png": 3})
    write_image(tmp_path / "in/b.png", draw_objects(4)[0].repeat(2, axis=0).repeat(2, axis=1))
    options = {"job": "pecan", "scale": FixedScale(1)}
    with patch.object(InspectionRun, "write_outputs") if was_killed else nullcontext():
        run_predict(on_decision=Mock(), **options)
    write_images({"c.png": 2})
    decisions = []

    run_predict(on_decision=decisions.append, resume=True, **options)

    assert {decision["photo"] for decision in decisions} == expected


def test_predict_counts_copy_within_sample_once(run_predict, write_images, tmp_path, read_output):
    write_images({"s1/a.png": 3, "s1/b.png": 3, "s1/c.png": 2, "s2/a.png": 4})
    table_path = tmp_path / "weights.csv"
    table_path.write_text("sample,weight_g\ns1,1\ns2,1")
    decisions = []

    actual = run_predict(job="pecan", scale=FixedScale(1), samples=table_path, on_decision=decisions.append)

    assert actual == {"s1/a.png": "3", "s1/b.png": "", "s1/c.png": "2", "s2/a.png": "4"}
    assert len(decisions) == 9
    row = read_output(tmp_path / "out/samples.csv")[0]
    assert (row["photos"], row["objects"], row["thousand_weight_g"]) == ("2", "5", "200.0")
    assert row["issue_codes"] == "duplicate_image"


def test_predict_gives_copied_view_no_vote(run_predict, write_images, tmp_path, read_output):
    write_images({f"s1/nut_{view}.png": 1 for view in (1, 2, 3)})
    job_path = tmp_path / "job.yaml"
    job_path.write_text("job: pecan\nviews: 3")

    run_predict(job=str(job_path), scale=FixedScale(1))

    assert [decision["decision"] for decision in read_output(tmp_path / "out/decisions.jsonl")] == ["recirculate"]


def test_predict_flags_copy_in_other_sample_until_it_is_deleted(run_predict, write_images, tmp_path, read_output):
    write_images({"s1/a.png": 3, "s2/a.png": 3, "s2/b.png": 2})

    run_predict()
    assert [row["issue_codes"] for row in read_output(tmp_path / "out/samples.csv")] == ["image_in_other_sample"] * 2

    (tmp_path / "in/s2/a.png").unlink()
    assert run_predict(resume=True) == {"s1/a.png": "3", "s2/b.png": "2"}
    assert [row["issue_codes"] for row in read_output(tmp_path / "out/samples.csv")] == ["", ""]


def test_predict_counts_copied_video_once(run_predict, tmp_path, read_output):
    (tmp_path / "in/s1").mkdir(parents=True)
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(STORED_RUNS_DIRECTORY / "pecan_video/in/belt.mp4", tmp_path / "in/s1" / name)

    run_predict()

    assert [row["issue_codes"] for row in read_output(tmp_path / "out/photos.csv")][1:] == ["duplicate_image"]
    assert [path.name for path in tmp_path.glob("out/overlays/*")] == ["a.mp4"]


def test_measure_counts_equal_images_once_only_if_their_labels_are_equal(tmp_path):
    image, labels = draw_objects(3)
    save_scene(tmp_path / "s1/a.png", image, labels)
    save_scene(tmp_path / "s1/b.png", image, labels)
    save_scene(tmp_path / "s1/c.png", image, draw_objects(2)[1])
    save_scene(tmp_path / "s2/a.png", *draw_objects(1))

    # The later runs must not read the outputs, or the earlier results, as labels.
    assert [inspection.measure(tmp_path, tmp_path / "out")["objects"] for _ in range(3)] == [6, 6, 6]


@pytest.fixture
def copied_run_without_hashes(run_predict, write_images, tmp_path):
    """A copy of a run on uncompressed images of one size, whose journal has no hashes, like one of format 1."""
    write_images({"a.bmp": 3, "b.bmp": 4})
    run_predict()
    journal_path = tmp_path / "out" / JOURNAL_FILENAME
    journal_path.write_text(re.sub(r'(\],"sha256":)"\w+"', r"\1null", journal_path.read_text()))
    for name in ("in", "out"):
        copy_directory(tmp_path / name, tmp_path / "copy" / name)
        shutil.rmtree(tmp_path / name)
    return tmp_path / "copy"


def test_find_path_identifies_uncompressed_image_without_hash_by_its_preview(copied_run_without_hashes):
    write_image(copied_run_without_hashes / "in/b.bmp", draw_objects(5)[0])

    _, results = read_journal(copied_run_without_hashes / "out")

    assert results["a.bmp"].source_file.sha256 is None
    assert results["a.bmp"].source_file.find_path() == copied_run_without_hashes / "in/a.bmp"
    assert results["b.bmp"].source_file.find_path() is None


def test_predict_resume_counts_renamed_uncompressed_image_without_hash_once(copied_run_without_hashes, run_predict):
    (copied_run_without_hashes / "in/a.bmp").rename(copied_run_without_hashes / "in/c.bmp")

    assert run_predict("copy/in", "copy/out", resume=True) == {"b.bmp": "4", "c.bmp": "3"}


def test_read_journal_locates_inputs_of_moved_format_1_run(tmp_path):
    directory = copy_directory(STORED_RUNS_DIRECTORY / "two_points", tmp_path / "moved")

    setup, results = read_journal(directory / "out")

    assert results["a.jpg"].source_file.find_path() == directory / "in/a.jpg"
    assert results["removed.jpg"].source_file.find_path() is None
    assert setup.arguments["inputs"] == [str(directory / "in")]
    assert CorrectionStore.read(directory / "out").match_images(results)["a.jpg"] == "a.jpg"
