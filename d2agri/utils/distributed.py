"""Multi-process helpers for `torchrun` and `train_net.py`. A single process does not import torch through them."""

import os
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import Any

from d2agri.errors import InputError

# The number of results that each process sends in one gather operation of `map_distributed`.
RESULTS_PER_GATHER = 4


def _is_initialized() -> bool:
    """Return whether a process group exists. None can exist before `torch.distributed` is imported."""
    dist = sys.modules.get("torch.distributed")
    # The attribute is missing while another thread is importing the module, and in builds without distributed support.
    return dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized()


def get_world_size() -> int:
    """Return the number of processes in the process group, or 1 if there is none."""
    return sys.modules["torch.distributed"].get_world_size() if _is_initialized() else 1


def get_rank() -> int:
    """Return the rank of this process in the process group, or 0 if there is none."""
    return sys.modules["torch.distributed"].get_rank() if _is_initialized() else 0


def is_main_process() -> bool:
    """Return whether this process has rank 0."""
    return get_rank() == 0


def get_launcher_world_size() -> int:
    """Return the number of processes that `torchrun` or `launch` started, even before they form a process group."""
    # Other schedulers also set WORLD_SIZE, for processes that are independent.
    if "LOCAL_RANK" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def get_local_gpu_index() -> int:
    """Return the index of the GPU that is assigned to this process."""
    if get_launcher_world_size() == 1:
        return 0
    import torch

    return int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1)


@contextmanager
def init_process_group(init_method: str = "env://") -> Iterator[None]:
    """Join the launcher's process group, and make this process's GPU the current device.

    Does nothing in a single process, or if a process group exists.

    Args:
        init_method: the rendezvous URL, as in `torch.distributed.init_process_group`.
    """
    world_size = get_launcher_world_size()
    if world_size == 1 or _is_initialized():
        yield
        return
    import torch.distributed

    from d2agri.utils import devices

    backend = "gloo"
    if devices.get_gpu_count():
        backend = "nccl"
        torch.cuda.set_device(get_local_gpu_index())
    torch.distributed.init_process_group(backend, init_method, world_size=world_size, rank=int(os.environ["RANK"]))
    yield
    _get_cpu_group.cache_clear()
    torch.distributed.destroy_process_group()


def _run_worker(
    local_rank: int,
    main: Callable[[], None],
    processes_per_machine: int,
    num_machines: int,
    machine_rank: int,
    dist_url: str,
) -> None:
    import torch

    os.environ["LOCAL_RANK"] = str(local_rank)
    os.environ["RANK"] = str(machine_rank * processes_per_machine + local_rank)
    os.environ["WORLD_SIZE"] = str(num_machines * processes_per_machine)
    if num_machines == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(torch.get_num_threads() // processes_per_machine, 1))
    with init_process_group(dist_url):
        main()


def launch(
    main: Callable[[], None], processes_per_machine: int, num_machines: int, machine_rank: int, dist_url: str
) -> None:
    """Run `main` in each process of a process group. Under `torchrun`, no further process is started.

    Args:
        main: a picklable function.
        processes_per_machine: one process per GPU. Without a GPU, the processes share the CPU cores.
        num_machines: the total number of machines.
        machine_rank: the index of this machine.
        dist_url: the rendezvous URL, such as "tcp://HOST:PORT". It is not used on a single machine.
    """
    import torch.multiprocessing

    from d2agri.utils import devices

    if get_launcher_world_size() > 1 or processes_per_machine * num_machines == 1:
        with init_process_group():
            main()
        return
    if processes_per_machine < 1:
        raise InputError(f"--num-gpus must be at least 1, got {processes_per_machine}.")
    gpu_count = devices.get_gpu_count()
    if 0 < gpu_count < processes_per_machine:
        raise InputError(f"--num-gpus must be at most this machine's {gpu_count} GPUs, got {processes_per_machine}.")
    if not 0 <= machine_rank < num_machines:
        raise InputError(f"--machine-rank must be in [0, {num_machines}), below --num-machines, got {machine_rank}.")

    with tempfile.TemporaryDirectory() as directory:
        if num_machines == 1:
            # A file-based rendezvous opens no port to the network.
            dist_url = f"file://{directory}/rendezvous"
        worker_arguments = (main, processes_per_machine, num_machines, machine_rank, dist_url)
        try:
            torch.multiprocessing.spawn(_run_worker, worker_arguments, nprocs=processes_per_machine)
        except torch.multiprocessing.ProcessExitedException as error:
            raise InputError(f"Process {error.error_index} exited, so all processes were stopped.") from error


@cache
def _get_cpu_group() -> Any:
    """Return a gloo group of all processes. It transfers Python objects without going through the GPU."""
    import torch.distributed

    if torch.distributed.get_backend() == "gloo":
        return None  # The default group.
    return torch.distributed.new_group(backend="gloo")


def synchronize() -> None:
    """Block until all processes have called this function."""
    if get_world_size() == 1:
        return
    import torch.distributed

    torch.distributed.barrier(group=_get_cpu_group())


def broadcast_object[Value](value: Value) -> Value:
    """Return the main process's picklable `value` in every process. All processes must call this."""
    if get_world_size() == 1:
        return value
    import torch.distributed

    values = [value]
    torch.distributed.broadcast_object_list(values, group=_get_cpu_group())
    return values[0]


def gather_objects[Value](value: Value) -> list[Value]:
    """Gather a picklable `value` from every process. All processes must call this.

    Returns:
        In the main process, the values in rank order. In the other processes, an empty list.
    """
    if get_world_size() == 1:
        return [value]
    import torch.distributed

    values = [value] * get_world_size() if is_main_process() else None
    torch.distributed.gather_object(value, values, group=_get_cpu_group())
    return values or []


def map_distributed[Input, Result](
    process_shard: Callable[[Sequence[Input]], Iterator[Result]], inputs: Sequence[Input]
) -> Generator[Result]:
    """Distribute `inputs` round-robin over the processes. All processes must exhaust the returned iterator.

    Args:
        process_shard: receives the inputs of one process, and yields one picklable result for each.
        inputs: the same sequence in every process.

    Yields:
        In the main process, all results in the order of `inputs`. In the other processes, nothing.
    """
    world_size = get_world_size()
    local_results = process_shard(inputs[get_rank() :: world_size])
    if world_size == 1:
        yield from local_results
        return
    for _ in range(0, len(inputs), RESULTS_PER_GATHER * world_size):
        results_by_rank = gather_objects(list(islice(local_results, RESULTS_PER_GATHER)))
        for index in range(RESULTS_PER_GATHER):
            for results in results_by_rank:
                if index < len(results):
                    yield results[index]
