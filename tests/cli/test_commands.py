import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import default_argument_parser

import d2agri
import train_net
from d2agri.checkpoint.model_file import load_model
from d2agri.data.dataset import read_dataset
from d2agri.inference.grad_cam import GradCam

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def run_train_net(config_name, options, overrides, settings):
    arguments = ["--config-file", CONFIG_DIRECTORY / f"{config_name}.yaml", *options, *overrides]
    for key, value in settings.items():
        arguments += [key, value]
    train_net.main(default_argument_parser().parse_args(map(str, arguments)))


@pytest.fixture
def read_lengths(read_output):
    return lambda output_directory: [float(row["length_px"]) for row in read_output(output_directory / "objects.csv")]


def test_predict_reports_millimeters_from_reference(
    run_cli, trained_run_directory, two_image_dataset, tmp_path, read_output
):
    model_path = trained_run_directory / "model.safetensors"
    process = run_cli("predict", model_path, two_image_dataset, "--reference", "coin=15", "--out", tmp_path)
    assert (process.returncode, process.stderr) == (0, "Running on cpu, with torch.\n")
    sizes = sorted((float(row["length_mm"]), float(row["width_mm"])) for row in read_output(tmp_path / "objects.csv"))
    assert [size for pair in sizes for size in pair] == pytest.approx([22, 14, 24, 13, 26, 14], rel=0.08)
    assert cv2.imread(str(tmp_path / "overlays/0.png.jpg")).shape == (128, 128, 3)


def test_predict_names_unreadable_image_and_processes_the_others(
    run_cli, trained_run_directory, two_image_dataset, tmp_path, read_output
):
    image_directory = shutil.copytree(two_image_dataset, tmp_path / "images")
    (image_directory / "0a.jpg").write_text("broken")
    process = run_cli("predict", trained_run_directory, image_directory, "--out", tmp_path / "out")
    assert process.returncode == 1
    assert "0a.jpg: not an image" in process.stderr
    assert [row["objects"] for row in read_output(tmp_path / "out/photos.csv")] == ["3", "", "2"]


def test_predict_no_refine_measures_network_masks(run_cli, two_image_dataset, tmp_path, read_lengths):
    image_path = two_image_dataset / "0.png"
    run_cli("predict", "grains", image_path, "--out", tmp_path / "refined")
    run_cli("predict", "grains", image_path, "--no-refine", "--out", tmp_path / "unrefined")
    expected = [row["length_px"] for row in d2agri.Inspector(d2agri.load("grains", refine=False))(image_path).rows]
    assert read_lengths(tmp_path / "unrefined") == pytest.approx(expected, abs=0.01)
    assert read_lengths(tmp_path / "refined") != pytest.approx(expected, abs=0.01)


def test_measure_reproduces_lengths_of_converted_predictions(
    run_cli, trained_run_directory, two_image_dataset, tmp_path, read_lengths
):
    run_cli("predict", trained_run_directory, two_image_dataset, "--out", tmp_path / "predicted")
    process = run_cli(
        "convert", tmp_path / "predicted/predictions.json", "--to", "labelme", "--out", tmp_path / "labels"
    )
    assert process.returncode == 0
    run_cli("measure", tmp_path / "labels", "--out", tmp_path / "measured")
    expected = read_lengths(tmp_path / "predicted")
    assert len(expected) == 5
    assert read_lengths(tmp_path / "measured") == pytest.approx(expected, abs=1)


def test_eval_no_refine_matches_coco_evaluator(
    run_cli, small_model_overrides, trained_run_directory, two_image_dataset, tmp_path, capsys
):
    options = ["--json", "--exact", "--no-refine"]
    actual = json.loads(run_cli("eval", trained_run_directory, two_image_dataset, *options).stdout)
    settings = {
        "MODEL.WEIGHTS": trained_run_directory / "model.safetensors",
        "DATASETS.TEST": two_image_dataset,
        "OUTPUT_DIR": tmp_path,
    }
    run_train_net("pecan/fast", ["--eval-only"], small_model_overrides("pecan"), settings)
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])
    for kind, task in [("box", "bbox"), ("mask", "segm")]:
        for metric in ("AP", "AP50", "AP75"):
            assert actual[kind][metric.lower()] == pytest.approx(expected[task][metric])


def test_eval_reports_grades_curves_and_confusions(run_cli, trained_run_directory, two_image_dataset, tmp_path):
    options = ["--json", "--exact", "--job", "pecan", "--mm-per-px", 0.2, "--out", tmp_path]
    metrics = json.loads(run_cli("eval", trained_run_directory, two_image_dataset, *options).stdout)
    assert metrics["by_grade"]["4"] == {"labelled": 3, "found": 3, "precision": 100, "recall": 100}
    assert "<polyline" in (tmp_path / "report.html").read_text()
    assert "Confusion" in run_cli("eval", trained_run_directory, two_image_dataset).stdout


def test_train_net_trains_on_registered_dataset(two_image_dataset, small_model_overrides, tmp_path, run_cli):
    run_cli("convert", two_image_dataset, "--to", "coco", "--out", tmp_path / "labels.json")
    register_coco_instances("two_images", {}, str(tmp_path / "labels.json"), str(two_image_dataset))
    settings = {"SOLVER.MAX_ITER": 2, "DATASETS.TRAIN": ("two_images",), "OUTPUT_DIR": tmp_path / "run"}
    run_train_net("tomato/fast", [], small_model_overrides("tomato"), settings)
    assert d2agri.load(tmp_path / "run").class_names == ("coin", "nut")


def test_check_runs_without_torch(two_image_dataset, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from d2agri.cli.main import main; main()"
    command = [sys.executable, "-c", script, "check", two_image_dataset, "--json"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert [(entry["class"], entry["objects"]) for entry in report["classes"]] == [("coin", 2), ("nut", 3)]
    assert cv2.imread(str(tmp_path / report["contact_sheet"]["path"])) is not None


def test_explain_highlights_objects(run_cli, trained_run_directory, two_image_dataset, tmp_path):
    assert run_cli("explain", trained_run_directory, two_image_dataset, "--out", tmp_path).returncode == 0
    assert len(list((tmp_path / "overlays").iterdir())) == 2

    grad_cam = GradCam(*load_model(trained_run_directory / "model.safetensors"), "res3")
    heat_map = grad_cam(cv2.imread(str(two_image_dataset / "0.png")))
    foreground = read_dataset(two_image_dataset).samples[0].labels.full_masks().any(0)
    assert heat_map[foreground].mean() > 2 * heat_map[~foreground].mean()


def test_demo_runs_twice_in_one_directory(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("d2agri.workflows.demonstration.SEEDS_BY_SPLIT", {"train": [0, 1], "val": [2], "test": [3]})
    for _ in range(2):
        process = run_cli("demo", "--out", tmp_path, "--minutes", 0.01)
        assert process.returncode == 0
        assert "on 1 photos that training never saw" in process.stdout
    assert (tmp_path / "results/overlays/003.jpg").is_file()


@pytest.mark.parametrize("job_name", ["count", "pecan", "rice", "seedling", "tomato", "filter_bag"])
def test_job_prints_settings_that_measure_accepts(run_cli, two_image_dataset, tmp_path, job_name):
    (tmp_path / "job.yaml").write_text(run_cli("job", job_name).stdout)
    options = ["--job", tmp_path / "job.yaml", "--reference", "coin=15", "--out", tmp_path / "out"]
    assert run_cli("measure", two_image_dataset, *options).stdout.startswith("3 ")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("chek DATA", "No such command"),
        ("check DATA --jsno", "No such option"),
        ("check nowhere", "nowhere: no such file or directory"),
        ("check DATA --rename nut", "OLD=NEW"),
        ("convert DATA --to voc --out OUT", "coco, labelme or yolo"),
        ("train DATA", "Missing option"),
        ("train DATA --out OUT --model walnut", "The models are filter_bag, pecan"),
        ("train DATA --out OUT --minutes 0", "must be positive"),
        ("train DATA --out OUT SOLVER.MAX_ITERS 5", "no setting SOLVER.MAX_ITERS"),
        ("train DATA --out OUT SOLVER.MAX_ITER many", "needs a value like"),
        ("train DATA --out OUT SOLVER.BASE_LR 0", "must be positive"),
        ("train DATA --out OUT SOLVER.MAX_ITER", "KEY VALUE pairs"),
        ("train DATA --out DATA/0.png", "0.png"),
        ("eval MODEL DATA --rename nut=pea", "'pea', which is not among those trained"),
        ("export MODEL --out OUT", "must name an .onnx file"),
        ("export MODEL --int8 --out OUT/a.onnx", "--photos"),
        ("compose DATA --out OUT --scenes 0", "at least 2"),
        ("eval MODEL DATA --split val", "no val split"),
        ("predict nothing.safetensors DATA --out OUT", "no such model file"),
        ("predict MODEL nowhere --out OUT", "no such file"),
        ("predict MODEL DATA/0.json --out OUT", "image or video"),
        ("predict MODEL DATA --out OUT --min-score 50", "must be in [0, 1], got 50"),
        ("predict MODEL DATA --out OUT --job walnut", "or one of count, pecan"),
        ("predict MODEL DATA --out OUT --mm-per-px -1", "positive number"),
        ("predict MODEL DATA --out OUT --reference coin=2,3", "CLASS=MM"),
        ("measure DATA --out OUT --reference euro=23", "not one of the classes"),
        ("predict MODEL DATA --out OUT --reference coin=23 --mm-per-px 1", "only one of"),
    ],
)
def test_invalid_command_prints_one_error_line_and_writes_nothing(
    run_cli, trained_run_directory, two_image_dataset, tmp_path, command, expected_message
):
    placeholders = {"DATA": two_image_dataset, "MODEL": trained_run_directory, "OUT": tmp_path / "out"}
    arguments = []
    for word in command.split():
        prefix, _, relative_path = word.partition("/")
        arguments.append(placeholders[prefix] / relative_path if prefix in placeholders else word)

    process = run_cli(*arguments)
    error_lines = [line for line in process.stderr.splitlines() if line.startswith("Error: ")]
    assert process.returncode
    assert error_lines == process.stderr.splitlines()[-1:]
    assert expected_message in error_lines[0]
    assert not (tmp_path / "out").exists()
