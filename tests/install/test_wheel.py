"""The wheel, built from the sdist and installed outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PRINT_PACKAGE_PATHS = (
    "import d2agri.utils.filesystem as f; print(f.CONFIG_DIRECTORY.parent, f.BUNDLED_MODEL_DIRECTORY.parent)"
)


def run_command(working_directory, *command, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    if check:
        assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture(scope="module")
def wheel_path(create_shared_directory):
    def build_wheel(directory):
        with pytest.MonkeyPatch.context() as monkeypatch:
            # The checkout's build already covers nvcc and the optimizer.
            monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_CUDA_COMPILER=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0")
            run_command(directory, sys.executable, "-m", "build", "--outdir", directory, REPOSITORY)

    return next(create_shared_directory("dist", build_wheel).glob("*.whl"))


def install_wheel(directory, wheel_path, venv_options=(), pip_options=()):
    """Install into `directory`/venv, and check that the package's data files come from there."""
    run_command(directory, sys.executable, "-m", "venv", "--without-pip", *venv_options, "venv")
    pip = [sys.executable, "-m", "pip", "--python", directory / "venv/bin/python"]
    run_command(directory, *pip, "install", "--no-compile", wheel_path, *pip_options)
    for package_path in run_command(directory, "venv/bin/python", "-c", PRINT_PACKAGE_PATHS).stdout.split():
        assert package_path.startswith(str(directory))
        assert Path(package_path, "py.typed").exists()
        assert Path(package_path, "reporting/fonts/wqy-microhei.ttc.gz").exists()


def test_light_install_runs_every_command_except_training(wheel_path, two_image_dataset, tmp_path, read_output):
    install_wheel(tmp_path, wheel_path)
    version_text = run_command(tmp_path, "venv/bin/d2agri", "--version").stdout
    assert "not installed (no torch or detectron2)" in version_text
    assert "CPU only" in version_text
    for command in [
        ["predict", "grains", two_image_dataset, "--job", "rice", "--out", "out"],
        ["eval", "grains", two_image_dataset],
        ["measure", two_image_dataset, "--job", "pecan", "--reference", "coin=20", "--out", "measured"],
        ["check", two_image_dataset],
        ["compose", two_image_dataset, "--scenes", "2", "--out", "scenes"],
        ["convert", two_image_dataset, "--to", "yolo", "--out", "yolo"],
        ["calibrate", "--board", "board.pdf"],
        ["sheet"],
    ]:
        run_command(tmp_path, "venv/bin/d2agri", *command)
    run_command(tmp_path, "venv/bin/python", "-c", "import d2agri.workflows.serving")
    assert read_output(tmp_path / "out/summary.json")["grains"] >= 3

    process = run_command(tmp_path, "venv/bin/d2agri", "train", two_image_dataset, "--out", "run", check=False)
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1
    assert "make install" in process.stderr


def test_full_install_trains_and_predicts(wheel_path, two_image_dataset, small_model_overrides, tmp_path, read_output):
    install_wheel(tmp_path, wheel_path, ["--system-site-packages"], ["--no-deps", "--force-reinstall"])
    options = ["--model", "rice", "--val", two_image_dataset, "--out", "run", "SOLVER.MAX_ITER", "2"]
    # The unoptimized extension would take long over the masks of an untrained model.
    options += [*small_model_overrides("rice"), "MODEL.SCORE_FLOOR", "0.99"]
    run_command(tmp_path, "venv/bin/d2agri", "train", two_image_dataset, *options)
    run_command(tmp_path, "venv/bin/d2agri", "predict", "run", two_image_dataset, "--job", "rice", "--out", "out")
    assert read_output(tmp_path / "out/summary.json")["photos"] == 2
