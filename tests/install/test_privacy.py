"""Prediction uses no network, and leaves no file outside its output directory."""

import os
import subprocess
import sys

import pytest

from d2agri.utils.filesystem import BUNDLED_MODEL_DIRECTORY

# Preloaded, these replace libc's functions for native libraries too.
NETWORK_BLOCKER_SOURCE = r"""
#include <stdio.h>
extern "C" int connect(int, const void*, unsigned) { fputs("NETWORK ACCESS: connect\n", stderr); return -1; }
extern "C" int getaddrinfo(const char*, const char*, const void*, void*) {
  fputs("NETWORK ACCESS: getaddrinfo\n", stderr);
  return -2;
}
"""


@pytest.fixture
def run_isolated(tmp_path):
    """Return a function that runs Python without a network, with an empty home and working directory `home`."""
    blocker_path = tmp_path / "blocker.so"
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", blocker_path]
    subprocess.run(compiler, input=NETWORK_BLOCKER_SOURCE, text=True, check=True)
    (tmp_path / "home").mkdir()
    environment = {
        name: value for name, value in os.environ.items() if "TELEMETRY" not in name and not name.startswith("XDG_")
    }
    environment |= {"HOME": str(tmp_path / "home"), "LD_PRELOAD": str(blocker_path)}

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path / "home", env=environment, capture_output=True, text=True)

    return run_python


def test_network_blocker_reports_connection(run_isolated):
    process = run_isolated("-c", "import socket; socket.socket(socket.AF_UNIX).connect('absent')")
    assert "NETWORK ACCESS: connect" in process.stderr


@pytest.mark.parametrize("model", ["grains", BUNDLED_MODEL_DIRECTORY / "grains.safetensors"], ids=["onnx", "torch"])
def test_predict_opens_no_connection_and_writes_only_outputs(run_isolated, two_image_dataset, tmp_path, model):
    input_paths = sorted(two_image_dataset.rglob("*"))
    process = run_isolated(
        "-m", "d2agri", "predict", model, two_image_dataset, "--device", "cpu", "--out", tmp_path / "out"
    )
    assert process.returncode == 0, process.stderr
    assert "NETWORK ACCESS" not in process.stderr
    assert list((tmp_path / "home").rglob("*")) == []
    assert sorted(two_image_dataset.rglob("*")) == input_paths
