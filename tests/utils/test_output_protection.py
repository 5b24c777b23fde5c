import subprocess
import sys

import pytest

from d2agri import InputError
from d2agri.utils.output_protection import (
    MANIFEST_FILENAME,
    lock_directory,
    lock_output_directory,
    stage_output_directory,
    validate_empty_directory,
    validate_not_exists,
    validate_not_inputs,
)

# Locks a directory and forks, as a data loader does. Both processes run until their standard input is closed.
LOCK_HOLDER_SCRIPT = """
import os, pathlib, sys
from d2agri.utils.output_protection import lock_directory

with lock_directory(pathlib.Path(sys.argv[1])):
    if os.fork() == 0:
        print("locked", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def publish_files(directory, names, inputs=()):
    with stage_output_directory(directory, "convert", inputs) as staging_directory:
        for name in names:
            (staging_directory / name).write_text("generated")


def test_validate_not_exists_names_path_and_option(tmp_path):
    validate_not_exists(tmp_path / "new.pdf")
    with pytest.raises(InputError, match=r"would be overwritten.*--board"):
        validate_not_exists(tmp_path, "--board")


def test_validate_empty_directory_rejects_file_and_non_empty_directory(tmp_path):
    validate_empty_directory(tmp_path)
    validate_empty_directory(tmp_path / "missing")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file"):
        with pytest.raises(InputError, match="is not empty"):
            validate_empty_directory(path)


def test_validate_not_inputs_resolves_symbolic_links(tmp_path):
    output_path = tmp_path / "labels.json"
    (tmp_path / "link.json").symlink_to(output_path)
    validate_not_inputs([output_path], [tmp_path / "other.json", None, 0])
    with pytest.raises(InputError, match="own input"):
        validate_not_inputs([output_path], [tmp_path / "link.json"])


def test_lock_directory_excludes_second_writer_and_creates_no_file(tmp_path):
    directory = tmp_path / "out"
    with lock_directory(directory):
        with pytest.raises(InputError, match="Another d2agri command is writing"), lock_directory(directory):
            pass
        assert list_names(directory) == []
    assert not directory.exists()


def test_lock_directory_rejects_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"), lock_directory(tmp_path / "file"):
        pass


def test_lock_directory_is_released_when_holder_is_killed_before_its_child(tmp_path):
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(InputError, match="Another d2agri command is writing"), lock_directory(tmp_path):
            pass
        holder.kill()
        holder.wait()
        with lock_directory(tmp_path):
            pass


def test_lock_directory_removes_only_temporary_paths(tmp_path):
    (tmp_path / ".partial-0123abcd.csv").touch()
    (tmp_path / ".partial-4567abcd/overlays").mkdir(parents=True)
    (tmp_path / ".partial-notes.txt").touch()
    with lock_directory(tmp_path):
        assert list_names(tmp_path) == [".partial-notes.txt"]


def test_lock_output_directory_rejects_outputs_of_other_command(tmp_path):
    publish_files(tmp_path, ["a.txt"])
    with pytest.raises(InputError, match="outputs of d2agri convert"), lock_output_directory(tmp_path, "predict"):
        pass


def test_output_directory_write_backs_up_modified_file(tmp_path):
    with lock_output_directory(tmp_path, "predict") as output_directory:
        output_directory.save_manifest()
        output_directory.write("table.csv", "first")
        (tmp_path / "table.csv").write_text("user edit")
        output_directory.write("table.csv", "second")
    assert (tmp_path / "table.csv").read_text() == "second"
    assert (tmp_path / "table.edited.csv").read_text() == "user edit"
    assert "table.edited.csv" in output_directory.notes[0]


def test_stage_output_directory_replaces_only_earlier_outputs(tmp_path):
    (tmp_path / "user.txt").write_text("user file")
    publish_files(tmp_path, ["old.txt"])
    publish_files(tmp_path, ["new.txt"])
    with pytest.raises(InputError, match=r"user\.txt would be overwritten"):
        publish_files(tmp_path, ["other.txt", "user.txt"])
    with pytest.raises(InputError, match="own input"):
        publish_files(tmp_path, ["other.txt"], inputs=[tmp_path / "new.txt"])
    assert list_names(tmp_path) == [MANIFEST_FILENAME, "new.txt", "user.txt"]
    assert (tmp_path / "user.txt").read_text() == "user file"
