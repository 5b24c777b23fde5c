"""Detection of inputs with equal content. A copy within a sample counts once, and one across samples is an issue."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from d2agri.io.images import EmbeddedImage, ImageSource
from d2agri.issues import Issue, IssueCode
from d2agri.pipeline.run_setup import RunSetup
from d2agri.results import ImageResult
from d2agri.results.source_file import SourceFile


def _get_content_key(result: ImageResult, has_model: bool, source: ImageSource | None = None) -> str | None:
    """Return a key that is equal for copies, or None if the content is unknown or `result` adds to no count.

    The labels that `measure` reads are part of the content.
    """
    if result.failed or not (result.instances or result.job_tables or result.video):
        return None
    content_hash = result.source_file.sha256 if result.source_file else None
    if isinstance(source, EmbeddedImage):
        content_hash = hashlib.sha256(source.content).hexdigest()
    if content_hash is None or has_model or result.encoded_detections is None:
        return content_hash
    labels = json.dumps(result.encoded_detections.annotations, default=float)
    return content_hash + hashlib.sha256(labels.encode()).hexdigest()


class DuplicateFilter:
    """Replaces the result of each later copy within a sample by one without instances.

    Args:
        sources: the run's still images by name.
    """

    def __init__(self, setup: RunSetup, sources: Mapping[str, ImageSource]) -> None:
        self._has_model = setup.has_model
        self._sources = sources
        self._sample_plan = setup.plan_samples()
        self._original_names: dict[tuple[Hashable, str | None], str] = {}

    def filter_result(self, result: ImageResult) -> ImageResult:
        """Return `result`, or its replacement if an earlier result of its sample has the same content."""
        content_key = _get_content_key(result, self._has_model, self._sources.get(result.name))
        if content_key is None:
            return result
        sample_names = self._sample_plan.get_sample_names(result.name)
        original_name = self._original_names.setdefault((sample_names, content_key), result.name)
        if original_name == result.name:
            return result
        return _create_duplicate_result(result.name, original_name, result.source_file)

    def find_duplicate_video(self, name: str, source_file: SourceFile) -> ImageResult | None:
        """Return the replacement result of a video file that is a copy, so that it need not be processed."""
        original_name = self._original_names.get((self._sample_plan.get_sample_names(name), source_file.sha256))
        if original_name is None:
            return None
        return _create_duplicate_result(name, original_name, source_file)


def _create_duplicate_result(name: str, original_name: str, source_file: SourceFile | None) -> ImageResult:
    issue = Issue(IssueCode.DUPLICATE_IMAGE, {"original": original_name})
    return ImageResult(name=name, issues=(issue,), source_file=source_file)


def flag_copies_across_samples(results: Sequence[ImageResult], setup: RunSetup) -> list[ImageResult]:
    """Add an issue to each result whose content is also counted in another sample.

    Such an image belongs to one of the samples only, but nothing tells to which, so each keeps its objects. Labeled
    data sets repeat images on purpose, so the results of `measure` are returned unchanged.
    """
    if not setup.has_model:
        return list(results)
    names_by_content = defaultdict(list)
    for result in results:
        content_key = _get_content_key(result, has_model=True)
        if content_key is not None:
            names_by_content[content_key].append(result.name)

    issues_by_name = {}
    for names in names_by_content.values():
        if len(names) > 1:
            for name in names:
                other_name = names[1] if name == names[0] else names[0]
                issues_by_name[name] = [Issue(IssueCode.IMAGE_IN_OTHER_SAMPLE, {"other": other_name})]
    return [
        result.with_issues(issues_by_name[result.name]) if result.name in issues_by_name else result
        for result in results
    ]
