"""The record of the model, job and scale that produced a line of the log."""

import hashlib
import json
from typing import Any, NamedTuple

from d2agri.pipeline.inspector import Inspector
from d2agri.service.result_log import ResultLog
from d2agri.utils.filesystem import to_json, write_text

ID_LENGTH = 12


class SetupRecord(NamedTuple):
    """The configuration of one start of the service.

    Attributes:
        summary: the value of `setup` in each line. Its `id` is a hash of everything that affects the results.
        details: the other values that `id` covers.
    """

    summary: dict[str, Any]
    details: dict[str, Any]


def describe_setup(inspector: Inspector) -> SetupRecord:
    """Describe an inspector. `model` is None if the caller has loaded the model."""
    job = inspector.job
    model = None
    if inspector.model_path is not None:
        model_hash = hashlib.sha256(inspector.model_path.read_bytes()).hexdigest()
        model = {"file": inspector.model_path.name, "sha256": model_hash}
    summary = {"model": model, "job": job.settings.job, "unit": job.scale.unit, "scale": job.scale.to_dict()}
    details = {
        "classes": list(job.class_names),
        "settings": job.settings.model_dump(mode="json"),
        "min_score": inspector.model.min_score,
        "refine": inspector.model.postprocess_config.refine_contours,
    }
    setup_id = hashlib.sha256(json.dumps(summary | details, sort_keys=True).encode()).hexdigest()[:ID_LENGTH]
    # The round trip turns tuples into lists, so that the summary equals one that is read from the log.
    return SetupRecord(json.loads(json.dumps({"id": setup_id, **summary})), details)


def save_setup(setup: SetupRecord, log: ResultLog) -> None:
    """Write setup-ID.json beside the log."""
    path = log.directory / f"setup-{setup.summary['id']}.json"
    if not path.exists():
        write_text(path, to_json(setup.summary | setup.details, indent=2))


def describe_setup_change(setup: SetupRecord, log: ResultLog) -> str | None:
    """Return a message if the last line of the log may have another setup."""
    if log.last_entry is None:
        return None
    prefix = f"The lines of {log.path} up to frame {log.last_frame_number}"
    previous_summary = log.last_entry.get("setup")
    if previous_summary is None:
        return f"{prefix} do not record their model, job and scale, which may differ."
    if previous_summary == setup.summary:
        return None
    changed_keys = [key for key, value in setup.summary.items() if key != "id" and value != previous_summary.get(key)]
    changes = ", ".join(changed_keys) or "settings"
    return f"{prefix} have another setup. Changed: {changes}. Each line records its own in `setup`."
