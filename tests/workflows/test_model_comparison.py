"""`d2agri table`."""

import json
import shutil

import pytest

import d2agri.workflows
from d2agri import InputError
from d2agri.reporting.paper_table import summarize_runs, to_markdown
from d2agri.workflows.model_comparison import list_paper_models

TWO_STEP_OVERRIDES = [
    *("INPUT.MIN_SIZE_TEST", "64"),
    *("INPUT.MAX_SIZE_TEST", "64"),
    *("INPUT.CROP_SIZE", "64"),
    *("SOLVER.MAX_ITER", "2"),
    *("TEST.VALIDATIONS", "1"),
]


def raise_keyboard_interrupt(*arguments, **keyword_arguments):
    raise KeyboardInterrupt


def test_list_paper_models_returns_network_ablations_and_baseline():
    actual = list_paper_models("pecan")
    assert len(actual) == 9  # One ablation equals the paper's network, and is omitted.
    assert actual[0] == "pecan/paper"
    assert actual[-1] == "stock/mask_rcnn"
    assert list_paper_models("tomato")[-1] == "stock/faster_rcnn"


def test_summarize_runs_reports_mean_and_standard_deviation_over_seeds():
    common_values = {"mask_ap": None, "mask_ap50": None, "parameters": 1234, "gflops": 2.0, "fps": 5.0, "steps": 100}
    runs = [common_values | {"model": "a", "box_ap": ap, "box_ap50": 2 * ap} for ap in (10, 20, 30)]

    header, _, trained_row, failed_row = to_markdown(
        summarize_runs(["a", "b"], runs, {"b": "No weights."})
    ).splitlines()

    assert header == "| model | seeds | box AP | box AP50 | parameters | GFLOPs | frames a second | steps | note |"
    assert trained_row == (
        "| `a` | 3 | 20.0 ± 10.0 | 40.0 ± 20.0 | 1,234 | 2.0 | 5.0 | 100 | "
        "1 of 3 runs are below a box AP50 of 30: train for longer. |"
    )
    assert failed_row == "| `b` | 0 |  |  |  |  |  |  | No weights. |"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"models": []}, "Pass --paper, --model or both"),
        ({"seeds": 0}, "--seeds must be positive, got 0"),
        ({"minutes": -1}, "--minutes must be positive, got -1"),
        ({"settings": ["SEED", "1"]}, "SEED cannot be overridden"),
        ({"resume": True}, "has no table to resume"),
    ],
)
def test_table_rejects_invalid_options_and_writes_nothing(two_image_dataset, tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        d2agri.workflows.table(two_image_dataset, tmp_path / "table", **{"models": ["tomato"]} | options)
    assert not (tmp_path / "table").exists()


def test_table_resumes_after_an_interruption(
    two_image_dataset, small_model_overrides, run_cli, tmp_path, read_output, monkeypatch
):
    data_directory = tmp_path / "data"
    output_directory = tmp_path / "table"
    for split in ("train", "val", "test"):
        shutil.copytree(two_image_dataset, data_directory / split)
    models = ["tomato/paper", "stock/faster_rcnn"]
    overrides = small_model_overrides("tomato/paper") + TWO_STEP_OVERRIDES
    first_run_directory = output_directory / "tomato-paper/seed0"

    def run_table(resume, settings=overrides):
        return d2agri.workflows.table(
            data_directory, output_directory, models=models, seeds=1, resume=resume, settings=settings
        )

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("d2agri.workflows.model_comparison.measure_network_cost", raise_keyboard_interrupt)
        run_table(resume=False)
    assert (first_run_directory / "checkpoint.pt").exists()
    with pytest.raises(InputError, match="Continue it with --resume"):
        run_table(resume=False)
    with pytest.raises(InputError, match="other settings"):
        run_table(resume=True, settings=[*overrides, "SOLVER.BASE_LR", "0.1"])

    rows = run_table(resume=True)

    for row in rows:
        assert row["parameters"] > 1000
        assert row["gflops"] > 0
        assert row["fps"] > 0
        assert row["steps"] == 2
    assert [row["model"] for row in read_output(output_directory / "table.csv")] == models
    assert "network_only" not in read_output(output_directory / "runs.csv")[0]
    assert "on 2 test photos" in (output_directory / "table.md").read_text()
    assert not (first_run_directory / "checkpoint.pt").exists()

    # A finished run is not trained again.
    monkeypatch.setattr("d2agri.workflows.model_comparison.train", raise_keyboard_interrupt)
    options = ["--out", output_directory, "--model", "tomato/paper", "--seeds", 1, "--resume"]
    process = run_cli("table", data_directory, *options, *overrides)
    assert process.returncode == 0
    assert to_markdown(rows[:1]) in process.stdout

    # A result that was measured with post-processing is measured again.
    result_path = first_run_directory / "result.json"
    postprocessed_result = read_output(result_path) | {"box_ap": 99.0}
    del postprocessed_result["network_only"]
    result_path.write_text(json.dumps(postprocessed_result))
    assert run_table(resume=True)[0]["box_ap"] == rows[0]["box_ap"]
