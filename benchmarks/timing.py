"""Timing and Markdown table output, shared by the benchmarks."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable

# One row of a table, by column name.
type TableRow = dict[str, object]

ROUND_COUNT = 3
# A function that takes longer than this is warmed up with one call, and timed with one call.
SLOW_CALL_SECONDS = 1.0


def _warm_up(function: Callable[[], object], call_count: int) -> None:
    deadline = time.perf_counter() + SLOW_CALL_SECONDS
    for _ in range(call_count):
        if time.perf_counter() < deadline:
            function()


def _sample_durations(function: Callable[[], object], seconds: float) -> list[float]:
    """Call `function` for `seconds`, and at least once. Return the duration of each call in seconds."""
    durations = []
    deadline = time.perf_counter() + seconds
    while True:
        start_time = time.perf_counter()
        function()
        torch = sys.modules.get("torch")  # not imported here, since some benchmarks run without it
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
        if time.perf_counter() > deadline:
            return durations


def measure_median_ms(*functions: Callable[[], object], seconds: float = 0.5, warmup_calls: int = 0) -> list[float]:
    """Time `functions` in interleaved rounds, so that a change in the machine's load affects all of them alike.

    Args:
        functions: each is called without arguments. Its time includes the GPU work that it launches.
        seconds: how long each function is timed, over all rounds.
        warmup_calls: the maximum number of untimed calls of each function.

    Returns:
        The median wall time of each function, in milliseconds.
    """
    for function in functions:
        _warm_up(function, warmup_calls)

    durations_per_function: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUND_COUNT):
        for function, durations in zip(functions, durations_per_function, strict=True):
            if durations and durations[0] > SLOW_CALL_SECONDS:
                continue
            durations.extend(_sample_durations(function, seconds / ROUND_COUNT))
    return [1000 * statistics.median(durations) for durations in durations_per_function]


def measure_graph_replay_ms(function: Callable[[], object], call_count: int = 10) -> float:
    """Return the GPU time of one call of `function`, in milliseconds.

    The CUDA graph contains `call_count` calls, which amortizes the cost of launching it.
    """
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(call_count):
            function()
    (graph_ms,) = measure_median_ms(graph.replay, seconds=0.05)
    return graph_ms / call_count


def format_replay_column(function: Callable[[], object]) -> TableRow:
    """Return the table column with the CUDA graph replay time of `function`, if torch's default device is a GPU."""
    import torch

    if torch.get_default_device().type != "cuda":
        return {}
    return {"replayed ms": measure_graph_replay_ms(function)}


def format_speedup_columns(our_ms: float, baseline_ms: float) -> TableRow:
    """Return the table columns that compare two times."""
    return {"ours ms": our_ms, "baseline ms": baseline_ms, "times faster": baseline_ms / our_ms}


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def print_table(title: str, rows: Iterable[TableRow]) -> None:
    """Print a Markdown table, each row as soon as it is available. The first row's keys are the header."""
    print(f"\n### {title}\n")
    for row_index, row in enumerate(rows):
        if row_index == 0:
            print("| " + " | ".join(row) + " |")
            print("|---" * len(row) + "|")
        cells = [_format_cell(value) for value in row.values()]
        print("| " + " | ".join(cells) + " |", flush=True)
