"""Selection of the results that a resumed run keeps. Results are matched to files by their content."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from d2agri.errors import InputError
from d2agri.io.prefetch import prefetch_map
from d2agri.pipeline.aggregation import mark_interrupted
from d2agri.pipeline.corrections import CorrectionStore
from d2agri.pipeline.journal import read_journal
from d2agri.pipeline.run_setup import RunSetup
from d2agri.results import ImageResult
from d2agri.results.source_file import SourceFile, describe_source_file
from d2agri.utils.filesystem import get_file_signature

# The keys of `RunSetup.origin` that must not change, with their names on the command line.
COMPARED_OPTIONS = {"model": "model", "min_score": "--min-score", "exact": "--exact", "refine": "--no-refine"}


class ResumedRun(NamedTuple):
    """What a resumed run takes over from the journal.

    Attributes:
        setup: extended by the inputs that have results but no longer exist, such as camera recordings.
        results: under the current names of their files. Their overlay paths are still the journal's.
        discards_results: whether the journal has rows that the resumed run may not produce again, because their
            file has been replaced, or is needed to apply corrections and has been deleted.
    """

    setup: RunSetup
    results: list[ImageResult]
    discards_results: bool


def _validate_same_setup(previous_setup: RunSetup, setup: RunSetup, directory: Path) -> None:
    changed_names = [
        name for key, name in COMPARED_OPTIONS.items() if previous_setup.origin.get(key) != setup.origin.get(key)
    ]
    if previous_setup.scale != setup.scale:
        changed_names.append("scale")
    if previous_setup.settings != setup.settings:
        changed_names.append("job")
    if changed_names:
        raise InputError(
            f"The run in {directory} used a different {changed_names[0]}. Pass the same options, or omit --resume."
        )


def _describe_candidate_files(paths: Mapping[str, Path], results: Iterable[ImageResult]) -> dict[str, SourceFile]:
    """Hash those of `paths` that have the size of a result's file. The others are new."""
    sizes = {result.source_file.signature[0] for result in results if result.source_file}
    names = []
    for name, path in paths.items():
        signature = get_file_signature(path)
        if signature is not None and signature[0] in sizes:
            names.append(name)
    source_files = prefetch_map(describe_source_file, [paths[name] for name in names])
    return {name: source_file for name, source_file in zip(names, source_files, strict=True) if source_file}


def _adopt_hashes(results: Mapping[str, ImageResult], files: Mapping[str, SourceFile]) -> dict[str, ImageResult]:
    """Give each result without a hash, from a journal of format 1, that of its file if the signature is unchanged."""
    files_by_path = {source_file.path: source_file for source_file in files.values()}
    updated_results = dict(results)
    for name, result in results.items():
        previous_file = result.source_file
        if previous_file is None or previous_file.sha256 is not None:
            continue
        current_file = files_by_path.get(previous_file.path) or files.get(name)
        if current_file is not None and current_file.signature == previous_file.signature:
            updated_results[name] = replace(result, source_file=current_file)
    return updated_results


def _match_files(results: Mapping[str, ImageResult], files: Mapping[str, SourceFile]) -> dict[str, str]:
    """Pair complete results and files of equal content, preferring equal names. Return the file name by result name."""
    file_names = {}
    unmatched_names_by_hash = defaultdict(list)
    for name, result in results.items():
        if result.source_file is None or result.source_file.sha256 is None:
            continue
        if result.failed or result.is_duplicate or result.is_revision or not result.is_finished:
            continue
        if name in files and files[name].sha256 == result.source_file.sha256:
            file_names[name] = name
        else:
            unmatched_names_by_hash[result.source_file.sha256].append(name)

    matched_file_names = set(file_names)
    for file_name, source_file in files.items():
        unmatched_names = unmatched_names_by_hash.get(source_file.sha256 or "")
        if unmatched_names and file_name not in matched_file_names:
            file_names[unmatched_names.pop(0)] = file_name
    return file_names


def _validate_replacement(result: ImageResult, path: Path, directory: Path) -> None:
    """Reject another file under the name of `result` if it has not replaced the result's file, which still exists."""
    previous_file = result.source_file
    if previous_file is None or path in previous_file.candidate_paths or previous_file.matches_file(path):
        return
    previous_path = previous_file.find_path()
    if previous_path is not None:
        raise InputError(
            f"{directory} has results for a different {result.name}, from {previous_path}. Choose another --out."
        )


def _may_be_renamed(result: ImageResult, new_files: Iterable[SourceFile]) -> bool:
    """Return whether a result without a hash may be that of one of `new_files`, the files that have no result.

    An equal size suffices: a false match only moves rows to the earlier results, but a missed one counts them twice.
    """
    previous_file = result.source_file
    if previous_file is None or previous_file.sha256 is not None:
        return False
    return any(file.signature[0] == previous_file.signature[0] for file in new_files)


def _close_recording(result: ImageResult) -> ImageResult:
    """Mark an interrupted video as final, because it cannot be read again."""
    if result.video is None:
        return result
    return replace(mark_interrupted(result), video=result.video._replace(is_finished=True))


def _extend_setup(setup: RunSetup, previous_setup: RunSetup, removed_names: list[str]) -> RunSetup:
    subdirectories = {name: previous_setup.subdirectories[name] for name in removed_names} | dict(setup.subdirectories)
    video_names = [*setup.video_names, *(name for name in removed_names if name in previous_setup.video_names)]
    return replace(setup, subdirectories=subdirectories, video_names=video_names)


def resume_run(directory: Path, setup: RunSetup, paths: Mapping[str, Path]) -> ResumedRun:
    """Select the results in a directory's journal that remain valid.

    A result follows its content to another name, and is kept if its file has been deleted. It is discarded if
    another file has taken its name.

    Args:
        setup: of the run that resumes.
        paths: the files of that run, by input name.

    Raises:
        InputError: if the journal's run had other options, or other files under the same names.
    """
    previous_setup, previous_results = read_journal(directory, include_revisions=False)
    _validate_same_setup(previous_setup, setup, directory)
    files = _describe_candidate_files(paths, previous_results.values())
    previous_results = _adopt_hashes(previous_results, files)
    file_names = _match_files(previous_results, files)
    current_hashes = {source_file.sha256 for source_file in files.values()} - {None}
    matched_file_names = set(file_names.values())
    new_files = [source_file for name, source_file in files.items() if name not in matched_file_names]

    results = {}
    removed_names = []
    discards_results = False
    for name, result in previous_results.items():
        source_file = result.source_file
        if name in file_names:
            file_name = file_names[name]
            results[file_name] = replace(result.with_name(file_name), source_file=files[file_name])
        elif source_file is not None and source_file.sha256 in current_hashes:
            continue  # Its content is processed again, or has another result.
        elif name in paths:
            # Inputs that have other files of the run are a copy of its inputs, and not another lot.
            if not file_names:
                _validate_replacement(result, paths[name], directory)
            discards_results |= result.has_data
        elif _may_be_renamed(result, new_files):
            discards_results |= result.has_data
        elif result.has_data or (source_file is None and result.rendering is not None):
            results[name] = _close_recording(result)
            removed_names.append(name)

    if removed_names:
        # A run of format 1, which has no start time, keeps corrected rows only in its tables.
        if previous_setup.start_time is None and CorrectionStore.read(directory).by_name:
            discards_results = True
        # The check for scale outliers cannot process these again, so they keep its last result.
        _, revised_results = read_journal(directory)
        for name in removed_names:
            if revised_results[name].is_revision and revised_results[name].has_data:
                results[name] = revised_results[name]
    return ResumedRun(_extend_setup(setup, previous_setup, removed_names), list(results.values()), discards_results)
