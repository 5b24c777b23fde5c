"""Training, evaluation and prediction in two processes that communicate through gloo on the loopback interface."""

import json
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import d2agri
from tests.engine.preloaded_process import start_script

TRAIN_NET_PATH = Path(__file__).parents[2] / "train_net.py"
CPU_LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
TIMEOUT_SECONDS = 300

RUN_TRAIN_NET_SCRIPT = f"""
import runpy, torch
torch.set_num_threads(1)
runpy.run_path({str(TRAIN_NET_PATH)!r}, run_name="__main__")
"""
# Makes each process save its own parameters after training.
SAVE_PARAMETERS_SCRIPT = """
import torch
from d2agri.engine.trainer import Trainer
from d2agri.utils import distributed

original_run = Trainer.run

def run_and_save_parameters(trainer, start_time):
    history = original_run(trainer, start_time)
    parameters = dict(trainer.solver.model.named_parameters())
    torch.save(parameters, trainer.run_directory.path / f"rank{distributed.get_rank()}.pt")
    return history

Trainer.run = run_and_save_parameters
"""
# Spares each worker the import of torch. The test of --num-gpus covers the real start method.
START_WORKERS_BY_FORK_SCRIPT = """
import functools, torch.multiprocessing
torch.multiprocessing.spawn = functools.partial(torch.multiprocessing.start_processes, start_method="fork")
"""
RUN_TORCHRUN_SCRIPT = "from torch.distributed.run import main; main()"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_processes_succeed(*process_contexts):
    with ExitStack() as stack:
        processes = [stack.enter_context(context) for context in process_contexts]
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            assert process.exitcode == 0


def test_train_net_keeps_parameters_equal_on_two_machines(two_image_dataset, small_model_overrides, tmp_path):
    arguments = ["--config-file", "rice", *small_model_overrides("rice"), "SOLVER.MAX_ITER", 6, "OUTPUT_DIR", tmp_path]
    arguments += ["DATASETS.TRAIN", two_image_dataset, "DATASETS.TEST", two_image_dataset]
    environment = CPU_LOOPBACK_ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
    }
    script = SAVE_PARAMETERS_SCRIPT + RUN_TRAIN_NET_SCRIPT
    assert_processes_succeed(
        start_script(script, arguments, environment | {"RANK": "0"}),
        start_script(script, arguments, environment | {"RANK": "1"}),
    )

    torch.testing.assert_close(torch.load(tmp_path / "rank0.pt"), torch.load(tmp_path / "rank1.pt"), rtol=0, atol=0)
    assert json.loads((tmp_path / "metrics.json").read_text())["best"]["photos"] == 2
    assert d2agri.load(tmp_path).class_names == ("coin", "nut")


@pytest.fixture
def evaluation_arguments(trained_run_directory, two_image_dataset, tmp_path):
    return [
        *("--config-file", trained_run_directory / "config.yaml"),
        "--eval-only",
        *("MODEL.WEIGHTS", trained_run_directory / "model.safetensors"),
        *("DATASETS.TEST", two_image_dataset),
        *("OUTPUT_DIR", tmp_path),
    ]


@pytest.fixture
def single_process_mask_ap(trained_run_directory, two_image_dataset, run_cli):
    result = run_cli("eval", trained_run_directory, two_image_dataset, "--json", "--exact", "--no-refine")
    return json.loads(result.stdout)["mask"]["ap"]


def parse_mask_ap(train_net_output):
    return json.loads(train_net_output.splitlines()[-1])["segm"]["AP"]


def test_train_net_evaluation_in_two_processes_matches_single_process(
    evaluation_arguments, single_process_mask_ap, tmp_path
):
    stdout_path = tmp_path / "stdout.txt"
    arguments = ["--num-gpus=2", *evaluation_arguments]
    assert_processes_succeed(start_script(RUN_TRAIN_NET_SCRIPT, arguments, CPU_LOOPBACK_ENVIRONMENT, stdout_path))
    assert parse_mask_ap(stdout_path.read_text()) == pytest.approx(single_process_mask_ap)


def test_train_net_evaluation_on_two_machines_matches_single_process(
    evaluation_arguments, single_process_mask_ap, tmp_path
):
    arguments = ["--num-machines=2", f"--dist-url=tcp://127.0.0.1:{find_free_port()}", *evaluation_arguments]
    stdout_path = tmp_path / "stdout.txt"
    script = START_WORKERS_BY_FORK_SCRIPT + RUN_TRAIN_NET_SCRIPT
    assert_processes_succeed(
        start_script(script, ["--machine-rank=0", *arguments], CPU_LOOPBACK_ENVIRONMENT, stdout_path),
        start_script(script, ["--machine-rank=1", *arguments], CPU_LOOPBACK_ENVIRONMENT),
    )
    assert parse_mask_ap(stdout_path.read_text()) == pytest.approx(single_process_mask_ap)


def test_predict_under_torchrun_writes_same_files_as_single_process(
    trained_run_directory, two_image_dataset, tmp_path, run_cli
):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for index in range(11):
        shutil.copy(two_image_dataset / f"{index % 2}.png", image_directory / f"{index:02}.png")
    arguments = ["predict", trained_run_directory, image_directory]
    arguments += ["--job=pecan", "--mm-per-px=0.8", "--exact", "--device=cpu"]

    torchrun_arguments = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    torchrun_arguments += ["-m", "d2agri", *arguments, "--out", tmp_path / "actual"]
    assert_processes_succeed(start_script(RUN_TORCHRUN_SCRIPT, torchrun_arguments, CPU_LOOPBACK_ENVIRONMENT))
    run_cli(*arguments, "--out", tmp_path / "expected")

    for name in ("objects.csv", "photos.csv", "decisions.jsonl", "overlays/10.png.jpg"):
        assert (tmp_path / "actual" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
