"""Over random sequences of file operations, runs, kills and edits, no row or edit is lost and no image counts twice."""

import csv
import os
import random
import shutil
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from d2agri.pipeline.aggregation import aggregate_lot
from d2agri.pipeline.corrected_results import ResultCorrector, get_model_detections
from d2agri.pipeline.corrections import CorrectionStore, ImageCorrections, to_stored_objects
from d2agri.pipeline.journal import JOURNAL_FILENAME, append_bytes, read_journal
from d2agri.reporting.output_directory import MANIFEST_COMMAND, create_rendering_saver
from d2agri.reporting.outputs import OUTPUT_FILENAMES, write_outputs
from d2agri.utils.output_protection import lock_output_directory
from d2agri.utils.progress import Progress
from d2agri.workflows import inspection

SEED_COUNT = int(os.environ.get("D2AGRI_HISTORY_SEEDS", "5"))
STEP_COUNT = 30
OBJECT_COUNT = 4
# Few names, so that they are reused. All BMP files of one image size have one file size.
IMAGE_NAMES = [f"{directory}{stem}.bmp" for directory in ("", "s1/", "s2/") for stem in "abc"]


def encode_content(content_id):
    """Return an image whose objects are centered at y = 13 + 2 * `content_id`, on a gray level of 3 * `content_id`."""
    image = np.full((128, 128, 3), 3 * content_id, np.uint8)
    for index in range(OBJECT_COUNT):
        image[4 + 2 * content_id : 22 + 2 * content_id, 6 + 30 * index : 28 + 30 * index] = 230
    return cv2.imencode(".bmp", image)[1].tobytes()


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def count_rows(directory):
    """Return the number of rows in objects.csv by (content id, sample, image name). A truncated row is skipped."""
    path = directory / "objects.csv"
    rows = read_rows(path) if path.exists() else []
    return Counter(
        (round((float(row["y_px"]) - 13) / 2), row["sample"], row["photo"]) for row in rows if None not in row.values()
    )


class SimulatedKill(BaseException):
    pass


@contextmanager
def kill_after_writes(write_count):
    """Fail every file system change after the first `write_count`, including those of cleanup handlers."""
    remaining_count = write_count

    def guard_write(function):
        def write_or_raise(*args, **kwargs):
            nonlocal remaining_count
            remaining_count -= 1
            if remaining_count == -1 and function is append_bytes:
                path, content, _ = args
                function(path, content[:3])
            if remaining_count < 0:
                raise SimulatedKill
            return function(*args, **kwargs)

        return write_or_raise

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, guard_write(getattr(os, name)))
        patch.setattr("d2agri.reporting.output_directory.append_bytes", guard_write(append_bytes))
        yield


class Scenario(Progress):
    """A user's directories, and a model of what their results must be."""

    def __init__(self, root, seed):
        self.rng = random.Random(seed)
        self.root = root
        self.input_directory = root / "project/in"
        self.output_directory = root / "project/out"
        self.content_ids = {}  # by image name
        self.content_count = 0
        self.acknowledged_ids = set()
        self.expected_counts = defaultdict(lambda: OBJECT_COUNT)  # by content id
        self.copied_ids = set()  # contents that were in two samples, each of which has its own corrections
        self.is_complete = False
        self.location_count = 0
        # This image keeps the inputs' common directory, and so the other images' names, constant.
        self.write_image("anchor.bmp")

    def update(self, task, fraction, status=""):
        self.acknowledged_ids.add(self.content_ids[status])

    def write_image(self, name, content_id=None):
        if content_id is None:
            content_id = self.content_count
            self.content_count += 1
        path = self.input_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_content(content_id))
        os.utime(path, (1e9, 1e9))  # all files have one signature
        self.content_ids[name] = content_id

    def choose_image(self):
        names = sorted(self.content_ids.keys() & IMAGE_NAMES)
        return self.rng.choice(names) if names else None

    def add_or_replace_image(self):
        self.write_image(self.rng.choice(IMAGE_NAMES))

    def copy_image(self):
        if name := self.choose_image():
            self.write_image(self.rng.choice(IMAGE_NAMES), self.content_ids[name])

    def delete_image(self):
        if name := self.choose_image():
            (self.input_directory / name).unlink()
            del self.content_ids[name]

    def rename_or_swap_images(self):
        if name := self.choose_image():
            other_name = self.rng.choice(IMAGE_NAMES)
            other_id = self.content_ids.get(other_name)
            self.write_image(other_name, self.content_ids[name])
            if other_id is None:
                (self.input_directory / name).unlink()
                del self.content_ids[name]
            else:
                self.write_image(name, other_id)

    def relocate_directory(self):
        """Move or copy the output directory, alone or with the images. A copy has new modification times."""
        if not self.output_directory.exists():
            return
        self.location_count += 1
        destination = self.root / f"location{self.location_count}"
        destination.mkdir()
        is_copy = self.rng.random() < 0.5

        def relocate(path, new_path):
            if is_copy:
                return shutil.copytree(path, new_path, copy_function=shutil.copyfile)
            return path.rename(new_path)

        if self.input_directory.parent == self.output_directory.parent and self.rng.random() < 0.7:
            self.input_directory = relocate(self.input_directory, destination / "in")
        self.output_directory = relocate(self.output_directory, destination / "out")

    def correct_image(self):
        """Remove an object as `review` does, and rewrite the outputs."""
        directory = self.output_directory
        if not (directory / JOURNAL_FILENAME).exists():
            return
        setup, results = read_journal(directory)
        images = [result for result in results.values() if result.is_image and result.source_file.find_path()]
        if not images:
            return
        image = self.rng.choice(images)
        content_id = round((image.instances[0].center[1] - 13) / 2)
        count = self.rng.randrange(1, OBJECT_COUNT)
        store = CorrectionStore.read(directory)
        corrections = ImageCorrections(
            sha256=image.source_file.sha256,
            size=(image.height, image.width),
            objects=to_stored_objects(*get_model_detections(image))[:count],
        )
        store.save(store.match_images(results).get(image.name, image.name), corrections)
        self.expected_counts[content_id] = count

        earlier_runs = self.list_earlier_runs()
        with lock_output_directory(directory, MANIFEST_COMMAND) as output_directory:
            output_directory.save_manifest([*OUTPUT_FILENAMES, *output_directory.file_signatures])
            corrector = ResultCorrector(setup, setup.build_job(), results, {})
            run = corrector.apply_corrections(store, create_rendering_saver(output_directory, setup))
            write_outputs(output_directory, aggregate_lot(run.setup, run.job, run.results), {})
            output_directory.save_manifest()
        assert self.list_earlier_runs() == earlier_runs
        self.check_counts()

    def list_earlier_runs(self):
        return sorted(self.output_directory.glob("earlier_results/*"))

    def predict(self, resume):
        samples_by_id = defaultdict(set)
        for name, content_id in self.content_ids.items():
            samples_by_id[content_id].add(name.rpartition("/")[0] or name)
        self.copied_ids |= {content_id for content_id, samples in samples_by_id.items() if len(samples) > 1}
        inspection.predict("grains", [self.input_directory], self.output_directory, resume=resume, progress=self)
        return samples_by_id

    def kill_run(self):
        self.is_complete = False
        with kill_after_writes(self.rng.randrange(70)):
            self.predict(resume=self.rng.random() < 0.6)

    def complete_run(self):
        resume = self.rng.random() < 0.8
        previous_counts = count_rows(self.output_directory)
        earlier_run_count = len(self.list_earlier_runs())

        samples_by_id = self.predict(resume)

        self.check_counts()
        counts = count_rows(self.output_directory)
        occurrence_counts = Counter(content_id for content_id, _, _ in counts)
        for content_id, samples in samples_by_id.items():
            assert occurrence_counts[content_id] == len(samples)
        for content_id, _, name in counts:
            assert self.content_ids.get(name, content_id) == content_id
            assert name in self.content_ids or (resume and content_id not in samples_by_id)
            if name in self.content_ids:
                overlay = cv2.imread(self.output_directory / f"overlays/{name}.jpg")
                assert round(overlay[-8:].mean() / 3) == content_id
        if self.is_complete:
            self.check_growth(resume, previous_counts, occurrence_counts, earlier_run_count)
        self.is_complete = True
        assert not [path for pattern in (".partial*", "*.edited*") for path in self.output_directory.rglob(pattern)]

    def check_growth(self, resume, previous_counts, current_ids, earlier_run_count):
        """A resumed run drops only replaced images, and a run is archived only if its rows are dropped."""
        replaced_names = [
            name
            for content_id, _, name in previous_counts
            if name in self.content_ids and content_id not in current_ids
        ]
        new_run_count = len(self.list_earlier_runs()) - earlier_run_count
        if not resume or replaced_names:
            assert new_run_count == 1
        elif not self.copied_ids:
            assert new_run_count == 0
        for content_id, _, name in previous_counts:
            assert not resume or content_id in current_ids or name in replaced_names

    def check_counts(self):
        for (content_id, _, _), count in count_rows(self.output_directory).items():
            assert count == self.expected_counts[content_id] or content_id in self.copied_ids

    def check_history(self):
        stored_ids = set()
        for directory in (self.output_directory, *self.list_earlier_runs()):
            counts = count_rows(directory)
            assert max(counts.values(), default=0) <= OBJECT_COUNT
            assert len({(content_id, sample) for content_id, sample, _ in counts}) == len(counts)
            stored_ids |= {content_id for content_id, _, _ in counts}
        assert self.acknowledged_ids <= stored_ids


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_predict_loses_no_row_or_edit_and_counts_no_image_twice(seed, tmp_path, monkeypatch, make_threshold_predictor):
    monkeypatch.setattr(inspection, "load", Mock(return_value=make_threshold_predictor(128)))
    monkeypatch.setattr(inspection, "resolve_runtime_model_path", Mock(return_value=Path(__file__)))
    for function_name in ("write_workbook", "write_report"):
        monkeypatch.setattr(f"d2agri.reporting.outputs.{function_name}", lambda path, _: path.touch())
    scenario = Scenario(tmp_path, seed)
    weights_by_step = {
        scenario.add_or_replace_image: 4,
        scenario.copy_image: 1,
        scenario.delete_image: 1,
        scenario.rename_or_swap_images: 3,
        scenario.relocate_directory: 2,
        scenario.correct_image: 3,
        scenario.kill_run: 3,
        scenario.complete_run: 3,
    }
    steps = scenario.rng.choices(list(weights_by_step), list(weights_by_step.values()), k=STEP_COUNT)

    for step in (*steps, scenario.complete_run):
        print(step.__name__, scenario.content_ids)  # shown on failure
        step()
        scenario.check_history()
