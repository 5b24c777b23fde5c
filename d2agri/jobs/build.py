"""The job registry, and the loading of job settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from d2agri.calibration.scale import Scale
from d2agri.errors import InputError
from d2agri.jobs.base import Job, match_class_names
from d2agri.jobs.filter_bag import FilterBagJob
from d2agri.jobs.pecan import PecanJob
from d2agri.jobs.rice import RiceJob
from d2agri.jobs.seedling import SeedlingJob
from d2agri.jobs.tomato import TomatoJob
from d2agri.utils.filesystem import CONFIG_DIRECTORY
from d2agri.utils.yaml_loading import read_settings_yaml

JOBS: dict[str, type[Job]] = {
    "count": Job,
    "pecan": PecanJob,
    "rice": RiceJob,
    "seedling": SeedlingJob,
    "tomato": TomatoJob,
    "filter_bag": FilterBagJob,
}
SHARED_SETTINGS_PATH = CONFIG_DIRECTORY / "jobs/shared.yaml"
# A top-level key of a settings file, with the comment above it and the indented lines below it.
SETTINGS_BLOCK_PATTERN = re.compile(r"((?:#.*\n)+(\w+):.*\n(?:  .*\n)*)")


def get_default_settings_path(job_name: str) -> Path:
    if job_name not in JOBS:
        raise InputError(f"job must be a settings file or one of {', '.join(JOBS)}, got {job_name!r}.")
    return CONFIG_DIRECTORY / "jobs" / f"{job_name}.yaml"


def format_job_settings(job_name: str) -> str:
    """Return the text of a job's default settings file, followed by the shared settings that it does not override."""
    job_text = get_default_settings_path(job_name).read_text(encoding="utf-8")
    shared_blocks = SETTINGS_BLOCK_PATTERN.findall(SHARED_SETTINGS_PATH.read_text(encoding="utf-8"))
    return job_text + "".join(block for block, key in shared_blocks if f"\n{key}:" not in job_text)


def _merge_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two levels deep."""
    merged = dict(defaults)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = defaults[key] | value
        else:
            merged[key] = value
    return merged


def _format_validation_error(path: Path, error: ValidationError) -> str:
    first_error = error.errors()[0]
    key = ".".join(map(str, first_error["loc"]))
    message = f"{path}: {key}: {first_error['msg']}."
    value = first_error["input"]
    if isinstance(value, str) and re.fullmatch(r"-?\d+,\d+", value):
        message += f" {value} has a decimal comma; use a decimal point."
    return message


def load_job(name_or_path: str, class_names: Sequence[str], scale: Scale) -> Job:
    """Create a job from its name or from a settings file.

    Args:
        name_or_path: a key of `JOBS`, or a YAML file with `job` and the settings that differ from the defaults.
        class_names: the classes of the model or labels.
        scale: the calibration that the job's sizes will be in.

    Raises:
        InputError: if the settings are invalid, or do not fit `class_names` or `scale`.
    """
    path = Path(name_or_path)
    if not path.is_file():
        path = get_default_settings_path(name_or_path)
    overrides = read_settings_yaml(path)
    if not isinstance(overrides, dict) or str(overrides.get("job")) not in JOBS:
        raise InputError(f"{path}: the key `job` is required, and must be one of {', '.join(JOBS)}.")

    job_class = JOBS[overrides["job"]]
    defaults = read_settings_yaml(SHARED_SETTINGS_PATH)
    defaults |= read_settings_yaml(get_default_settings_path(overrides["job"]))
    try:
        settings = job_class.settings_class.model_validate(_merge_settings(defaults, overrides), context=path.parent)
    except ValidationError as error:
        raise InputError(_format_validation_error(path, error)) from error

    for key, names in overrides.items():
        if key not in settings.class_name_keys:
            continue
        unknown_names = set(names) - match_class_names(names, [*class_names, *defaults[key]])
        if unknown_names:
            raise InputError(
                f"{path}: {key} contains {min(unknown_names)!r}, but the classes are {', '.join(class_names)}."
            )
    return job_class(settings, class_names, scale)


def deserialize_job(settings: Mapping[str, Any], class_names: Sequence[str], scale: Scale) -> Job:
    """Create a job from complete settings, as a journal or summary.json stores them."""
    job_class = JOBS[settings["job"]]
    return job_class(job_class.settings_class.model_validate(settings, context=Path()), class_names, scale)
