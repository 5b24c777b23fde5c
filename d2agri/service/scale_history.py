"""The check for scale outliers where images arrive one at a time, and no result can be withdrawn."""

import json
from collections import deque
from contextlib import suppress
from pathlib import Path

from d2agri.calibration.scale import Scale
from d2agri.pipeline.scale_outliers import (
    MIN_INLIER_COUNT,
    ScaleObservation,
    detect_resizing,
    find_reference_outliers,
    is_resolution_dependent,
)
from d2agri.results import ImageResult
from d2agri.utils.filesystem import read_json, write_text

HISTORY_FILENAME = ".d2agri-scale-history.json"
MAX_GROUP_LENGTH = 32
MAX_GROUP_COUNT = 64
# With a reference object, all images are in one group.
REFERENCE_GROUP_KEY = "reference"


class ScaleHistory:
    """Compares each image with recent ones that had the same calibration, also before a restart.

    Images are grouped by size. A group is confirmed by its second image, and an image is never rejected for
    contradicting a group that was confirmed after its own. So one resized image that comes first does not reject the
    rest, and any number of later ones do not become the majority. It is not thread-safe.

    Args:
        directory: stores the history. One for another `scale` is discarded.
    """

    def __init__(self, directory: Path, scale: Scale) -> None:
        self._path = directory / HISTORY_FILENAME
        self._scale = scale
        self._scale_key = json.dumps(scale.to_dict(), sort_keys=True)
        # The least recently extended group is first.
        self._groups: dict[str, deque[ScaleObservation]] = {}
        self._confirmed_keys: list[str] = []

        stored = read_json(self._path) if self._path.exists() else {}
        if stored.get("scale") == self._scale_key:
            self._confirmed_keys = stored["confirmed"]
            for key, observations in stored["groups"].items():
                self._groups[key] = deque(map(ScaleObservation._make, observations), MAX_GROUP_LENGTH)

    def observe_image(self, result: ImageResult) -> ScaleObservation | None:
        """Return the argument for the other methods, or None if the image's scale cannot be compared."""
        if result.mm_per_px and (self._scale.reference or is_resolution_dependent(self._scale)):
            observation = ScaleObservation.from_result(result)
            if observation.log_widths or self._scale.reference:
                return observation
        return None

    def find_contradiction(self, observation: ScaleObservation) -> str | None:
        """Return the reason for an image's `IssueCode.NO_SCALE`, or None if the history supports its scale."""
        if self._scale.reference:
            observations = [observation, *self._groups.get(REFERENCE_GROUP_KEY, ())]
            return find_reference_outliers(observations, self._scale.reference).get(0)
        for key in self._list_overruling_keys(observation.group_key):
            reason = detect_resizing(observation, self._groups[key])
            if reason is not None:
                return reason
        return None

    def add_observation(self, observation: ScaleObservation) -> None:
        """Record an image that was logged, whether or not it was rejected."""
        key = REFERENCE_GROUP_KEY if self._scale.reference else observation.group_key
        group = self._groups.pop(key, deque(maxlen=MAX_GROUP_LENGTH))
        group.append(observation)
        self._groups[key] = group
        if len(group) == MIN_INLIER_COUNT:
            self._confirmed_keys.append(key)
        if len(self._groups) > MAX_GROUP_COUNT:
            del self._groups[next(iter(self._groups))]
            self._confirmed_keys = [key for key in self._confirmed_keys if key in self._groups]
        if len(group) <= MIN_INLIER_COUNT:
            # The image is logged, so its request must succeed. The next save includes this change.
            with suppress(OSError):
                self.save()

    def save(self) -> None:
        """Write the history, if it has any image."""
        if self._groups:
            groups = {key: list(group) for key, group in self._groups.items()}
            stored = {"scale": self._scale_key, "confirmed": self._confirmed_keys, "groups": groups}
            write_text(self._path, json.dumps(stored))

    def _list_overruling_keys(self, key: str) -> list[str]:
        """Return the groups that reject a further image of group `key` if they contradict it."""
        if key in self._confirmed_keys:
            return self._confirmed_keys[: self._confirmed_keys.index(key)]
        if len(self._groups.get(key, ())) + 1 >= MIN_INLIER_COUNT:
            return self._confirmed_keys
        return list(self._groups)
