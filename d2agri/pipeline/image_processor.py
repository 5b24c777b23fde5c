"""Runs the pipeline over many images. Threads decode ahead of the network, and measure and render behind it."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from d2agri.calibration.scale import Scale
from d2agri.errors import InputError
from d2agri.io.images import ImageSource, ImageWithMetadata, read_image_with_metadata
from d2agri.io.prefetch import prefetch_map
from d2agri.issues import Issue, IssueCode
from d2agri.pipeline.grading import DetectedImage
from d2agri.pipeline.journal import prepare_for_journal
from d2agri.pipeline.run_setup import RunSetup
from d2agri.results import ImageResult
from d2agri.results.image_result import Rendering
from d2agri.results.source_file import SourceFile, describe_source_file
from d2agri.utils.filesystem import format_timestamp


def make_read_issue(error: InputError, source: object, code: IssueCode = IssueCode.UNREADABLE) -> Issue:
    """Convert a decoding error to an issue, without the file's path, which its row already names."""
    return Issue(code, {"reason": str(error).removeprefix(f"{source}: ")})


class _StageOutput[T](NamedTuple):
    name: str
    source_file: SourceFile | None
    value: T | Issue  # an issue if the image could not be decoded


@dataclass(frozen=True)
class ImageProcessor:
    """The stages from an image's source to the result that the journal stores.

    Attributes:
        detect: takes an image's name, source and pixels. It runs on the caller's thread, one image at a time.
        grade: takes the output of `detect`, and a scale that overrides the image's. It runs on any thread.
        render: draws a result that has its `content`. It runs on any thread.
    """

    setup: RunSetup
    sources: Mapping[str, ImageSource]
    detect: Callable[[str, ImageSource, ImageWithMetadata], DetectedImage]
    grade: Callable[[DetectedImage, Scale | None], ImageResult]
    render: Callable[[ImageResult], Rendering]

    def process_images(self, names: Sequence[str], scale: Scale | None = None) -> Generator[ImageResult]:
        """Yield the result of each of `names`, in order. An unreadable image gives a result with `failed` set."""
        with closing(prefetch_map(self._decode_image, names)) as decoded_images:
            yield from prefetch_map(partial(self._finish_image, scale=scale), self._detect_objects(decoded_images))

    def _decode_image(self, name: str) -> _StageOutput[ImageWithMetadata]:
        source = self.sources[name]
        # The file is hashed first, so that a file that changes during the read is processed again on resume.
        source_file = describe_source_file(source)
        try:
            return _StageOutput(name, source_file, read_image_with_metadata(source))
        except InputError as error:
            return _StageOutput(name, source_file, make_read_issue(error, source))

    def _detect_objects(
        self, decoded_images: Iterator[_StageOutput[ImageWithMetadata]]
    ) -> Iterator[_StageOutput[DetectedImage]]:
        for name, source_file, image in decoded_images:
            if isinstance(image, Issue):
                yield _StageOutput(name, source_file, image)
            else:
                yield _StageOutput(name, source_file, self.detect(name, self.sources[name], image))

    def _finish_image(self, stage_output: _StageOutput[DetectedImage], scale: Scale | None) -> ImageResult:
        name, source_file, detected = stage_output
        if isinstance(detected, Issue):
            result = ImageResult(name=name, issues=(detected,), failed=True)
        else:
            result = self.grade(detected, scale)
            result = prepare_for_journal(result, self.render(result), self.setup)
        if source_file is None:
            return result
        _, modification_time_ns = source_file.signature
        return replace(result, source_file=source_file, time=format_timestamp(modification_time_ns / 1e9))
