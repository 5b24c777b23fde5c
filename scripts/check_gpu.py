"""Runs every check and benchmark that needs a GPU, offline and in under 9 minutes on 16 cores.

    python scripts/check_gpu.py --out DIR [--data DIR] [--device cpu] [STEP ...]

The correctness steps run concurrently, the main job first. The timed steps follow, one at a time. Each step has its
own timeout and log file. After each step, report.md and logs.tar.gz are rewritten, so an interrupted run keeps what it
has measured. With `--device cpu`, it runs a short form of each step that does not need a GPU.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]

CORRECTNESS_TIMEOUT = 180  # seconds; with the timed steps' timeouts, the total is under 9 minutes
CPU_TIMEOUT = 900
TIMEOUT_EXIT_CODE = 124  # of coreutils' timeout


@dataclass(frozen=True)
class Step:
    """One command. Timed steps run alone."""

    name: str
    command: list[str]
    timeout: int
    is_timed: bool = False
    required_module: str | None = None
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    status: str
    seconds: float = 0.0
    failed: bool = False


def build_benchmark_command(script_name: str, device: str, *arguments: str) -> list[str]:
    return [sys.executable, f"benchmarks/{script_name}.py", "--device", device, *arguments]


def build_gpu_steps(work_directory: str, data_options: list[str]) -> list[Step]:
    """Return the steps for a GPU, in order of importance.

    Args:
        work_directory: a temporary directory for the models that a step trains.
        data_options: `--data DIR`, or nothing for synthetic images.
    """

    def build_timed_step(name: str, timeout: int, script_name: str, *arguments: str, module: str | None = None) -> Step:
        return Step(name, build_benchmark_command(script_name, "cuda", *arguments), timeout, True, module)

    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--kernel-name", "kns=d2agri", "--tool"]
    sanitized_tests = [*PYTEST, "tests/ops", "-m", "gpu and not slow_under_sanitizer"]
    # memcheck detects an access beyond a tensor only if the tensor has an allocation of its own.
    without_caching = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    model_tests = [*PYTEST, "tests/devices/test_gpu.py", "--numprocesses", "auto", "--maxprocesses", "4"]
    return [
        Step("main_job", build_benchmark_command("main_job", "cuda", *data_options), CORRECTNESS_TIMEOUT),
        Step("operators", [*PYTEST, "tests/ops", "-m", "gpu"], CORRECTNESS_TIMEOUT),
        Step("memcheck", [*sanitizer, "memcheck", *sanitized_tests], CORRECTNESS_TIMEOUT, environment=without_caching),
        Step("racecheck", [*sanitizer, "racecheck", *sanitized_tests], CORRECTNESS_TIMEOUT),
        Step("models", model_tests, CORRECTNESS_TIMEOUT, environment={"OMP_NUM_THREADS": "2"}),
        build_timed_step("operator_times", 70, "operators", "--brief"),
        build_timed_step("kernel_bandwidth", 25, "kernel_bandwidth"),
        build_timed_step("prediction_profile", 45, "prediction_profile", *data_options),
        build_timed_step("training_profile", 90, "training_profile"),
        build_timed_step("peer_times", 40, "inference_latency", work_directory, "grains", module="ultralytics"),
        build_timed_step("training_times", 50, "training_step"),
    ]


def build_cpu_steps(work_directory: str, data_options: list[str]) -> list[Step]:
    """Return the short form of the steps that run without a GPU. The arguments are those of `build_gpu_steps`."""

    def build_timed_step(name: str, script_name: str, *arguments: str, module: str | None = None) -> Step:
        return Step(name, build_benchmark_command(script_name, "cpu", *arguments), CPU_TIMEOUT, True, module)

    return [
        Step("main_job", build_benchmark_command("main_job", "cpu", "--minutes", "0.2", *data_options), CPU_TIMEOUT),
        Step("operators", [*PYTEST, "tests/ops", "-m", "known_answer and not gpu and not emulated"], CPU_TIMEOUT),
        Step("models", [*PYTEST, "tests/modeling/test_configs.py", "-k", "every_config and rice/fast"], CPU_TIMEOUT),
        build_timed_step("operator_times", "operators", "--brief", "forward", "fast"),
        build_timed_step("prediction_profile", "prediction_profile", "--repeats", "1", *data_options),
        build_timed_step("training_profile", "training_profile", "--steps", "1", "tomato/fast"),
        build_timed_step("peer_times", "inference_latency", work_directory, "grains", module="ultralytics"),
        build_timed_step("training_times", "training_step"),
    ]


def run_step(step: Step, log_path: Path) -> StepResult:
    """Run `step` with its output in `log_path`. At its timeout, its child processes are stopped with it."""
    if not shutil.which(step.command[0]):
        return StepResult(f"not run: {step.command[0]} is not installed")
    if step.required_module and not importlib.util.find_spec(step.required_module):
        return StepResult(f"not run: {step.required_module} is not installed")

    command = ["timeout", "--kill-after=3", str(step.timeout), *step.command]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment
    start_time = time.monotonic()
    with log_path.open("w") as log_file:
        process = subprocess.run(command, cwd=REPOSITORY, env=environment, stdout=log_file, stderr=log_file)
    seconds = time.monotonic() - start_time

    if process.returncode == 0:
        return StepResult("passed", seconds)
    if process.returncode == TIMEOUT_EXIT_CODE:
        return StepResult(f"FAILED: timed out, see logs/{log_path.name}", seconds, failed=True)
    return StepResult(f"FAILED: see logs/{log_path.name}", seconds, failed=True)


def read_tables(log_path: Path) -> list[str]:
    """Return the lines of the Markdown tables in a log, with their headings."""
    lines = []
    for line in log_path.read_text(errors="replace").splitlines():
        if line.startswith("### "):
            lines += ["", line, ""]
        elif line.startswith("|"):
            lines.append(line)
    return lines


class Report:
    """The results so far, in `output_directory`."""

    def __init__(self, output_directory: Path) -> None:
        self.path = output_directory / "report.md"
        self.archive_path = output_directory / "logs.tar.gz"
        self.log_directory = output_directory / "logs"
        self.log_directory.mkdir(parents=True, exist_ok=True)
        self.has_failure = False
        self._summary_lines = ["| step | result | seconds |", "|---|---|---|"]
        self._table_lines: list[str] = []

    def get_log_path(self, step: Step) -> Path:
        return self.log_directory / f"{step.name}.log"

    def add_result(self, step: Step, result: StepResult) -> None:
        """Record a finished step, and rewrite the report and the archive."""
        self.has_failure |= result.failed
        self._summary_lines.append(f"| {step.name} | {result.status} | {result.seconds:.0f} |")
        print(self._summary_lines[-1], file=sys.stderr, flush=True)
        if result.seconds:
            self._table_lines += read_tables(self.get_log_path(step))
        self.path.write_text("\n".join([*self._summary_lines, *self._table_lines, ""]))

        temporary_path = self.archive_path.with_suffix(".partial")
        with tarfile.open(temporary_path, "w:gz") as archive:
            archive.add(self.path, self.path.name)
            archive.add(self.log_directory, self.log_directory.name)
        temporary_path.replace(self.archive_path)


def run_steps(steps: list[Step], report: Report) -> None:
    """Run the correctness steps concurrently, then each timed step alone."""
    correctness_steps = [step for step in steps if not step.is_timed]
    timed_steps = [step for step in steps if step.is_timed]
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        futures = {executor.submit(run_step, step, report.get_log_path(step)): step for step in correctness_steps}
        for future in as_completed(futures):
            report.add_result(futures[future], future.result())
    for step in timed_steps:
        report.add_result(step, run_step(step, report.get_log_path(step)))


def has_usable_gpu() -> bool:
    """Probe in a child process, so that this one holds no CUDA context."""
    probe = "from d2agri import gpus; assert gpus.count()"
    return subprocess.run([sys.executable, "-c", probe], stderr=subprocess.DEVNULL).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", choices=[step.name for step in build_gpu_steps("", [])])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="labelled images; by default, synthetic ones")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    args = parser.parse_args()
    if args.data and not args.data.is_dir():
        parser.error(f"--data must be a directory, got {args.data}.")
    if args.device == "cuda" and not has_usable_gpu():
        sys.exit("d2agri can use no GPU here; `d2agri --version` says why. --device cpu runs the short form.")

    report = Report(args.out)
    data_options = ["--data", str(args.data.absolute())] if args.data else []
    build_steps = build_gpu_steps if args.device == "cuda" else build_cpu_steps
    with tempfile.TemporaryDirectory() as work_directory:
        steps = build_steps(work_directory, data_options)
        selected_steps = [step for step in steps if not args.steps or step.name in args.steps]
        if not selected_steps:
            parser.error(f"{', '.join(args.steps)} cannot run with --device {args.device}.")
        run_steps(selected_steps, report)
    print(report.path.read_text(), end="")
    sys.exit(report.has_failure)


if __name__ == "__main__":
    main()
