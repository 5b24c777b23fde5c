"""The helpers without a process group. `tests/engine/test_distributed.py` runs them in two processes."""

import subprocess
import sys

import pytest

from d2agri import InputError
from d2agri.utils import distributed

SINGLE_PROCESS_SCRIPT = """
import sys
from d2agri.utils import distributed

with distributed.init_process_group():
    assert distributed.get_world_size() == 1
    assert distributed.is_main_process()
    distributed.synchronize()
    assert distributed.get_local_gpu_index() == 0
    assert distributed.broadcast_object("value") == "value"
    assert distributed.gather_objects("value") == ["value"]
    assert list(distributed.map_distributed(iter, [1, 2, 3])) == [1, 2, 3]
assert "torch" not in sys.modules
"""


def test_helpers_do_not_import_torch_in_single_process():
    subprocess.run([sys.executable, "-c", SINGLE_PROCESS_SCRIPT], check=True)


def test_get_launcher_world_size_requires_local_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert distributed.get_launcher_world_size() == 1
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert distributed.get_launcher_world_size() == 4
    assert distributed.get_world_size() == 1


@pytest.mark.parametrize(
    ("process_count", "machine_rank", "message"), [(0, 0, "--num-gpus .* got 0"), (1, 2, "--machine-rank .* got 2")]
)
def test_launch_rejects_invalid_arguments(process_count, machine_rank, message):
    with pytest.raises(InputError, match=message):
        distributed.launch(print, process_count, num_machines=2, machine_rank=machine_rank, dist_url="")
