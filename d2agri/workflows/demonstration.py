"""`d2agri demo`: training, evaluation and grading on synthetic images of pecans."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from d2agri.calibration.scale import ReferenceScale
from d2agri.data.synthetic.scenes import COIN_DIAMETER_MM, generate_nut_scene, save_scene
from d2agri.utils.output_protection import stage_output_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress
from d2agri.workflows.evaluation import evaluate
from d2agri.workflows.inspection import predict
from d2agri.workflows.training import train

SEEDS_BY_SPLIT = {"train": range(40), "val": range(100, 108), "test": range(200, 212)}


def demo(
    out: Path, minutes: float = 2.0, settings: Sequence[str] = (), progress: Progress = NULL_PROGRESS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Generate a dataset, fine-tune the bundled model on it, and evaluate and grade its test split.

    Args:
        out: the output directory, which receives `photos/`, `run/` and `results/`.
        minutes: the time budget for training.
        settings: config overrides, as alternating keys and values.
        progress: receives progress updates.

    Returns:
        The metrics on the test split, and the summary of grading that split.
    """
    scale = ReferenceScale("reference", COIN_DIAMETER_MM)
    with stage_output_directory(out, "demo", (), ["run/model.safetensors", "results/report.html"]) as staging_directory:
        dataset_directory = staging_directory / "photos"
        run_directory = staging_directory / "run"
        for split, seeds in SEEDS_BY_SPLIT.items():
            for seed in seeds:
                image, labels = generate_nut_scene(seed)
                save_scene(dataset_directory / split / f"{seed:03}.jpg", image, labels)

        try:
            train(
                dataset_directory, run_directory, model="grains", minutes=minutes, settings=settings, progress=progress
            )
        except KeyboardInterrupt:
            # Drop the hint about resuming, since the checkpoint is deleted with the staging directory.
            raise KeyboardInterrupt from None

        test_directory = dataset_directory / "test"
        results_directory = staging_directory / "results"
        metrics = evaluate(run_directory, test_directory, scale, job="pecan", progress=progress)
        summary = predict(run_directory, [test_directory], results_directory, "pecan", scale, progress=progress)
        return metrics, summary
