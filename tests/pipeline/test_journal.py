"""The journal's round trip, and its migration from format 1."""

import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from d2agri import InputError
from d2agri.calibration.scale import FixedScale
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import ImageWithMetadata
from d2agri.io.sample_table import SampleTableEntry
from d2agri.issues import Issue, IssueCode
from d2agri.pipeline.inspector import LabelInspector
from d2agri.pipeline.journal import (
    FORMAT_VERSION,
    JOURNAL_FILENAME,
    encode_result,
    encode_setup,
    prepare_for_journal,
    read_journal,
)
from d2agri.pipeline.run_setup import RunSetup
from d2agri.results.image_result import Rendering, VideoSummary
from d2agri.results.instance_result import TrackSummary
from d2agri.results.source_file import SourceFile

FORMAT_1_DIRECTORIES = sorted(
    path.parent for path in (Path(__file__).parents[1] / "stored/results_format1").glob(f"*/out/{JOURNAL_FILENAME}")
)
# A file name need not be valid Unicode.
IMAGE_NAME = "米\udcff.png"


@pytest.fixture
def setup():
    return RunSetup(
        class_names=["plant"],
        scale=FixedScale(0.5).to_dict(),
        settings={"job": "seedling"},
        origin={"model": None},
        notes=["A note."],
        subdirectories={IMAGE_NAME: ""},
        video_names=[],
        sample_table={"tray": SampleTableEntry([(IMAGE_NAME, "")], 1.5, {"variety": "early"})},
    )


@pytest.fixture
def result(setup, tmp_path):
    settings_path = tmp_path / "job.yaml"
    settings_path.write_text("job: seedling\ntray: {rows: 1, columns: 2}\nleave_out: [{circle: [150, 50, 9]}]")
    plants = [SyntheticObject("plant", x, 50, 40, 30) for x in (5, 70, 150)]
    image, labels = draw_scene(plants, 100, 200)
    inspector = LabelInspector(["plant"], settings_path, FixedScale(0.5))
    result = inspector.inspect(IMAGE_NAME, None, ImageWithMetadata(image, dpi=(50.8, 50.8)), labels)
    result = prepare_for_journal(result, Rendering("overlays/a.jpg", {"url": "data:"}), setup)
    issue = Issue(IssueCode.REGION_OUTSIDE_IMAGE, {"width": 200, "height": 100})
    return replace(result, issues=(issue,), source_file=SourceFile("/images/a.png", (1, 2), "0" * 64))


def write_journal(directory, *lines):
    (directory / JOURNAL_FILENAME).write_bytes(b"".join(lines))


def test_read_journal_restores_setup_and_every_field_of_result(setup, result, tmp_path):
    write_journal(tmp_path, encode_setup(setup, tmp_path), encode_result(result, tmp_path))

    actual_setup, results = read_journal(tmp_path)

    assert actual_setup == setup
    actual = results[IMAGE_NAME]
    for field in fields(result):
        assert getattr(actual, field.name) == getattr(result, field.name), field.name
    assert len(actual.instances) == 2
    assert np.allclose(actual.detections.boxes, result.detections.boxes)


def test_read_journal_joins_parts_of_video_and_keeps_its_preview(setup, result, tmp_path):
    instances = [replace(instance, track=TrackSummary(0, 9, 10, 0.36, 1.0, 2.0)) for instance in result.instances]
    first_part = replace(result, instances=tuple(instances[:1]), video=VideoSummary(10, 1, 1, 0, False))
    last_part = replace(
        result,
        instances=tuple(instances[1:]),
        video=VideoSummary(20, 2, 1, 0, True),
        rendering=result.rendering._replace(preview={}),
    )
    write_journal(
        tmp_path,
        encode_setup(setup, tmp_path),
        encode_result(first_part, tmp_path),
        encode_result(last_part, tmp_path, is_continuation=True),
    )

    (actual,) = read_journal(tmp_path)[1].values()

    assert list(actual.instances) == instances
    assert actual.video == last_part.video
    assert actual.rendering == first_part.rendering


@pytest.mark.parametrize(("include_revisions", "expected_mm_per_px"), [(True, None), (False, 0.5)])
def test_read_journal_applies_revisions_on_request(setup, result, tmp_path, include_revisions, expected_mm_per_px):
    revision = replace(result, mm_per_px=None, is_revision=True)
    write_journal(
        tmp_path, encode_setup(setup, tmp_path), encode_result(result, tmp_path), encode_result(revision, tmp_path)
    )

    _, results = read_journal(tmp_path, include_revisions)

    assert results[IMAGE_NAME].mm_per_px == expected_mm_per_px


@pytest.mark.parametrize("line", [b"[]\n", b"{}\n", b"not JSON\n", b"\xff\n"])
def test_read_journal_rejects_corrupt_line(setup, tmp_path, line):
    for lines in ([line], [encode_setup(setup, tmp_path), line]):
        write_journal(tmp_path, *lines)
        with pytest.raises(InputError, match="is corrupt"):
            read_journal(tmp_path)


def test_read_journal_rejects_empty_file(tmp_path):
    write_journal(tmp_path)

    with pytest.raises(InputError, match="is corrupt"):
        read_journal(tmp_path)


def test_read_journal_rejects_newer_format(tmp_path):
    write_journal(tmp_path, b'{"d2agri_format": %d}\n' % (FORMAT_VERSION + 1))

    with pytest.raises(InputError, match="Upgrade"):
        read_journal(tmp_path)


@pytest.mark.parametrize("directory", FORMAT_1_DIRECTORIES, ids=lambda directory: directory.parent.name)
def test_read_journal_migrates_every_cell_and_sentence_of_format_1(directory):
    # The text after the last newline is empty, or a line that an interruption truncated.
    _, *records = map(json.loads, (directory / JOURNAL_FILENAME).read_text().split("\n")[:-1])
    expected_image_rows = {}
    expected_object_rows = {}
    for record in records:
        name = record["row"]["photo"]
        previous_rows = expected_object_rows[name] if record["continues"] else []
        expected_object_rows[name] = previous_rows + record["rows"]
        expected_image_rows[name] = record["row"]

    _, results = read_journal(directory)

    assert results.keys() == expected_image_rows.keys()
    for name, result in results.items():
        assert result.rows == expected_object_rows[name]
        assert result.row == expected_image_rows[name] | {"issue_codes": result.issue_codes}
        assert IssueCode.OTHER not in [issue.code for issue in result.issues]
