"""Resolution of a command's INPUT arguments to named images, videos and cameras."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from d2agri.errors import InputError
from d2agri.io.camera_source import (
    DEFAULT_CAMERA_SETTINGS,
    CameraSettings,
    CameraSource,
    parse_camera_source,
    validate_camera_settings,
)
from d2agri.io.file_listing import get_relative_names, is_image_file, is_raw_file, is_video_file, list_files
from d2agri.utils.filesystem import to_absolute_path


class InputSources(NamedTuple):
    """The inputs of a command. A file's name is its path relative to the deepest directory common to the inputs.

    Attributes:
        images: image files by name.
        videos: video files and cameras by name.
        skipped: files that are neither images nor videos, by name.
        subdirectories: for each image and video file name, its directory relative to the deepest directory common
            to the INPUT arguments, or "" if it is directly in that directory.
    """

    images: dict[str, Path]
    videos: dict[str, Path | CameraSource]
    skipped: dict[str, Path]
    subdirectories: dict[str, str]


def list_inputs(
    inputs: Sequence[str | Path], camera_settings: CameraSettings = DEFAULT_CAMERA_SETTINGS
) -> InputSources:
    """Expand the INPUT arguments of a command.

    Args:
        inputs: files, directories (searched recursively) and cameras (see `parse_camera_source`).
        camera_settings: what is requested from each camera.

    Raises:
        InputError: a path does not exist, or there is no image, video or camera.
    """
    cameras: dict[str, CameraSource] = {}
    files: list[Path] = []
    input_directories = []
    for argument in inputs:
        camera = parse_camera_source(str(argument), camera_settings)
        path = to_absolute_path(Path(argument))
        if camera is not None:
            _add_camera(cameras, camera)
        elif not path.exists():
            raise InputError(f"{argument}: no such file or directory.")
        elif path.is_dir():
            # An empty directory is reported among the skipped files.
            files.extend(list_files(path) or [path])
            input_directories.append(path)
        else:
            files.append(path)
            input_directories.append(path.parent)

    validate_camera_settings(camera_settings, has_camera=bool(cameras))
    media_paths = _select_media_files(files)
    if not media_paths and not cameras:
        arguments = ", ".join(map(str, inputs))
        raise InputError(f"{arguments}: contains no file with the suffix of an image or video format.")

    images = {}
    videos: dict[str, Path | CameraSource] = {}
    subdirectories = {}
    root = os.path.commonpath(input_directories) if input_directories else ""
    for name, path in zip(get_relative_names(media_paths), media_paths, strict=True):
        if is_video_file(path):
            videos[name] = path
        else:
            images[name] = path
        subdirectories[name] = "/".join(path.parent.relative_to(root).parts)

    skipped_paths = sorted(set(files) - set(media_paths))
    skipped_names = get_relative_names(skipped_paths + media_paths)[: len(skipped_paths)]
    skipped = dict(zip(skipped_names, skipped_paths, strict=True))
    return InputSources(images, videos | cameras, skipped, subdirectories)


def _add_camera(cameras: dict[str, CameraSource], camera: CameraSource) -> None:
    """Add `camera` unless it is present. Further streams of one host get a numbered name."""
    if any(other.address == camera.address for other in cameras.values()):
        return
    name = camera.name
    stream_number = 1
    while name in cameras:
        stream_number += 1
        name = f"{camera.name}_stream{stream_number}"
    cameras[name] = replace(camera, name=name)


def _select_media_files(files: list[Path]) -> list[Path]:
    """Select images, videos, and raw files that have no image of the same stem in their directory.

    Such a raw file fails to decode later, which tells the user that it was not processed.
    """
    image_stems = {path.with_suffix("") for path in files if is_image_file(path)}
    media_paths = []
    for path in files:
        is_unconverted_raw_file = is_raw_file(path) and path.with_suffix("") not in image_stems
        if is_image_file(path) or is_video_file(path) or is_unconverted_raw_file:
            media_paths.append(path)
    return media_paths
