"""Start-up and shutdown of `d2agri review`."""

import secrets
import socket
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from d2agri.errors import InputError
from d2agri.inference.prompts import PromptSegmenter
from d2agri.io.sources import list_inputs
from d2agri.pipeline.corrections import CORRECTIONS_DIRECTORY
from d2agri.pipeline.journal import JOURNAL_FILENAME
from d2agri.review.app import create_app
from d2agri.review.session import ReviewSession
from d2agri.review.source_verifier import has_recorded_signature
from d2agri.review.stored_run import DEFAULT_MODEL, StoredRun
from d2agri.review.training_job import MODELS_DIRECTORY, TrainingJob
from d2agri.service.server import LOOPBACK_HOST, Server, create_listener, get_listener_url
from d2agri.utils.filesystem import to_absolute_path
from d2agri.utils.output_protection import MANIFEST_FILENAME, lock_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress
from d2agri.workflows.inspection import predict

RESULTS_DIRECTORY = "results"  # the output directory within a directory of images
TOKEN_BYTE_COUNT = 16
REDIRECT_PAGE = '<!doctype html><meta http-equiv="refresh" content="0; url={url}"><a href="{url}">d2agri review</a>'


class ReviewServer(Server):
    """The server of one review. It generates a new token, so a page of an earlier server cannot use it.

    Attributes:
        url: the address of the page. It contains the token.
    """

    def __init__(self, session: ReviewSession, training_job: TrainingJob, listener: socket.socket) -> None:
        token = secrets.token_hex(TOKEN_BYTE_COUNT)
        self.url = f"{get_listener_url(listener)}/{token}/"
        super().__init__(create_app(session, training_job, token), listener)


def _prepare_output_directory(directory: Path, progress: Progress) -> Path:
    """Return `directory` if it has a journal, or else its results subdirectory, running `predict` if needed."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory. Pass an output directory, or a directory of images.")
    if (directory / JOURNAL_FILENAME).exists():
        return directory
    if (directory / MANIFEST_FILENAME).exists():
        raise InputError(f"{directory} has no journal from this version. Run d2agri predict or d2agri measure again.")

    output_directory = directory / RESULTS_DIRECTORY
    if not (output_directory / JOURNAL_FILENAME).exists():
        predict(Path(DEFAULT_MODEL), [directory], output_directory, progress=progress)
    return output_directory


def _has_new_images(directory: Path, run: StoredRun) -> bool:
    """Return whether `directory` is the run's only input, and has an image whose name or content is new to the run."""
    input_names = [Path(input_path).name for input_path in run.setup.arguments.get("inputs", ())]
    if directory == run.directory or input_names != [directory.name]:
        return False
    try:
        images = list_inputs([directory]).images
    except InputError:  # All images have been removed.
        return False

    job = run.setup.build_job()
    files_by_path = {Path(source_file.path): source_file for source_file in run.source_files.values()}
    for name, path in images.items():
        if job.is_auxiliary_file(path):
            continue
        source_file = files_by_path.get(path) or run.source_files.get(name)
        if source_file is None:
            return True
        if not has_recorded_signature(source_file, path) and not source_file.matches_file(path):
            return True
    return False


def _is_interrupted_training_job(run: StoredRun) -> bool:
    """Return whether the run is the prediction of a `TrainingJob`, and lacks the results of some inputs."""
    model_path = Path(run.setup.arguments.get("model", ""))
    missing_names = run.setup.subdirectories.keys() - run.results.keys()
    return model_path.is_relative_to(run.directory / MODELS_DIRECTORY) and bool(missing_names)


def _load_complete_run(directory: Path, output_directory: Path, progress: Progress) -> StoredRun:
    """Read the run, after predicting the images that are new in `directory` or that a training job did not reach."""
    run = StoredRun.read(output_directory)
    if _has_new_images(directory, run):
        inputs = [directory]
    elif _is_interrupted_training_job(run):
        inputs = []  # the run's own
    else:
        return run

    try:
        run.rerun_prediction(progress, inputs=inputs)
    except InputError as error:
        progress.log_message(f"Some images are not in the results: {error}")
    return StoredRun.read(output_directory)


@contextmanager
def open_review_server(
    directory: Path,
    port: int = 0,
    prompt_segmenter: PromptSegmenter | None = None,
    progress: Progress = NULL_PROGRESS,
) -> Iterator[ReviewServer]:
    """Lock a directory for review, and yield a server on the loopback interface that is not running yet.

    Opening an output directory changes no file, except to finish the work of a server that was killed. On exit, any
    training is stopped, and the outputs are updated with all edits.

    Args:
        directory: an output directory of `predict` or `measure`, or a directory of images.
        port: 0 selects a free port.
        prompt_segmenter: by default, one with the default model.

    Raises:
        InputError: if the directory has no images to review, or is open in another server.
    """
    with ExitStack() as stack:
        listener = stack.enter_context(create_listener(LOOPBACK_HOST, port))
        output_directory = to_absolute_path(_prepare_output_directory(directory, progress))
        try:
            stack.enter_context(lock_directory(output_directory / CORRECTIONS_DIRECTORY))
        except InputError as error:
            message = f"{output_directory} is open in another d2agri review. Use its page, or stop it."
            raise InputError(message) from error

        run = _load_complete_run(to_absolute_path(directory), output_directory, progress)
        session = ReviewSession(run, prompt_segmenter or PromptSegmenter())
        training_job = TrainingJob()
        try:
            if not run.reviewable_results:
                raise InputError(
                    f"{output_directory} has no images to review. "
                    "Videos and images embedded in label files are not supported."
                )
            progress.log_message(f"Results and corrections: {output_directory}")
            yield ReviewServer(session, training_job, listener)
        finally:
            training_job.stop()
            session.output_refresher.close()
            if refresh_error := session.output_refresher.error:
                progress.log_message(f"The corrections are saved, but the outputs are not up to date: {refresh_error}")


@contextmanager
def open_in_browser(url: str) -> Iterator[None]:
    """Open `url` in the default web browser, through a private redirect file that exists until the block exits.

    The browser's command line is visible to all users, so it must not contain the token.
    """
    with TemporaryDirectory(prefix="d2agri-review-") as private_directory:
        redirect_path = Path(private_directory, "open.html")
        redirect_path.write_text(REDIRECT_PAGE.format(url=url))
        threading.Thread(target=webbrowser.open, args=(redirect_path.as_uri(),), daemon=True).start()
        yield


def run_review_server(
    directory: Path,
    port: int = 0,
    open_browser: bool = True,
    prompt_model: str | None = None,
    progress: Progress = NULL_PROGRESS,
) -> None:
    """Serve the review page until Ctrl-C is pressed.

    Args:
        directory, port: as for `open_review_server`.
        open_browser: whether to open the page in the default web browser.
        prompt_model: the name or directory of the prompt model. By default, that of `PromptSegmenter`.
    """
    with open_review_server(directory, port, PromptSegmenter(prompt_model), progress) as server:
        progress.log_message(f"Open {server.url} in a browser.")
        progress.log_message("Ctrl-C stops the server; each edit is saved immediately.")
        with open_in_browser(server.url) if open_browser else nullcontext():
            server.run_until_stopped()
