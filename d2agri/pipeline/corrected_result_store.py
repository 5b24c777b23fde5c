"""The latest corrected result of each image, which keeps its rows if the image is deleted or replaced afterward."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from d2agri.pipeline.corrections import ImageCorrections
from d2agri.pipeline.journal import FORMAT_VERSION, decode_result, encode_result
from d2agri.results import ImageResult
from d2agri.results.image_result import CorrectionSummary
from d2agri.utils.filesystem import read_json, write_text

CORRECTED_RESULTS_DIRECTORY = ".d2agri-corrected"


def compute_result_key(original: ImageResult, corrections: ImageCorrections | None, context: Sequence[object]) -> str:
    """Return a hash of all that a corrected result depends on. The image's name is not part of it.

    Args:
        original: the image's result in the journal.
        context: the scales and settings, as JSON values or objects with a stable `repr`.
    """
    assert original.encoded_detections is not None
    dependencies = [
        FORMAT_VERSION,
        original.source_file and original.source_file.sha256,
        original.encoded_detections.annotations,
        corrections and corrections.model_dump_json(),
        context,
    ]
    return hashlib.sha256(json.dumps(dependencies, sort_keys=True, default=repr).encode()).hexdigest()[:32]


class CorrectedResultStore:
    """One file for each result in an output directory, named by its `compute_result_key`.

    Attributes:
        read_only: makes `save_result` and `remove_other_results` do nothing.
    """

    def __init__(self, output_directory: Path, read_only: bool = False) -> None:
        self.read_only = read_only
        self._output_directory = output_directory
        self._directory = output_directory / CORRECTED_RESULTS_DIRECTORY

    def save_result(self, key: str, result: ImageResult) -> None:
        """Store a result that has been prepared for the journal."""
        path = self._directory / key
        if not self.read_only and not path.exists():
            line = encode_result(replace(result, source_file=None), self._output_directory).decode()
            write_text(path, f"[{json.dumps(result.corrections, default=int)},{line}]")

    def load_result(self, key: str, original: ImageResult, class_names: Sequence[str]) -> ImageResult | None:
        """Return the stored result with the name and files of `original`, and with these class indices, or None."""
        path = self._directory / key
        if not path.exists():
            return None
        summary, entry = read_json(path)
        result = decode_result(entry, self._output_directory).with_name(original.name)
        assert result.encoded_detections is not None and result.rendering is not None and original.rendering is not None
        return replace(
            result,
            corrections=summary and CorrectionSummary(*summary),
            source_file=original.source_file,
            encoded_detections=result.encoded_detections.with_classes(class_names),
            rendering=result.rendering._replace(overlay_path=original.rendering.overlay_path),
        )

    def remove_other_results(self, keys: Collection[str]) -> None:
        """Delete the results whose key is not among `keys`."""
        for path in self._directory.glob("*"):
            if not self.read_only and path.name not in keys:
                path.unlink()
