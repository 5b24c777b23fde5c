"""An index of a dataset directory, which resolves the image of a label file and the split of a path."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from d2agri.data.records import DatasetWarnings
from d2agri.errors import InputError
from d2agri.io.file_listing import is_image_file, list_files
from d2agri.utils.filesystem import to_absolute_path

SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
# The conventional image directories of YOLO and Pascal VOC.
IMAGE_DIRECTORY_NAMES = {"images", "JPEGImages"}


def infer_split(names: Sequence[str]) -> str | None:
    """Return the split of the last of `names` that denotes one, such as "Training" or "val2017"."""
    for name in reversed(names):
        split = SPLIT_BY_NAME.get(name.lower().rstrip("0123456789"))
        if split:
            return split
    return None


def tokenize_name(name: str) -> list[str]:
    """Split `name` at underscores and all other characters that are not alphanumeric."""
    return re.split(r"[\W_]+", name)


def parse_declared_path(declared_path: str | None) -> PurePosixPath:
    """Parse a path from a label file, which may have been written on any operating system."""
    return PurePosixPath(str(declared_path or "").strip().replace("\\", "/"))


def _normalize_stem(stem: str) -> str:
    """Ignore case, and whether accents are composed: macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", stem).casefold()


class DirectoryIndex:
    """The files below a dataset's root directory.

    The directory is listed on first use, because a single COCO file may be located in a very large one.

    Attributes:
        root: the absolute path of the directory.
        warnings: collects the warnings of all readers.
    """

    def __init__(self, root: Path) -> None:
        self.root = to_absolute_path(root)
        self.warnings = DatasetWarnings()

    @cached_property
    def files(self) -> list[Path]:
        """All files below `root`, in the order of `list_files`."""
        return list_files(self.root)

    @cached_property
    def image_paths(self) -> list[Path]:
        """The files that have the suffix of an image format."""
        return [path for path in self.files if is_image_file(path)]

    @cached_property
    def _images_by_directory_and_stem(self) -> dict[tuple[Path | None, str], list[Path]]:
        """The stems are normalized, and the directory None matches any directory."""
        images: dict[tuple[Path | None, str], list[Path]] = defaultdict(list)
        for path in self.image_paths:
            stem = _normalize_stem(path.stem)
            images[path.parent, stem].append(path)
            images[None, stem].append(path)
        return images

    def find_images(self, stem: str, directory: Path | None = None) -> list[Path]:
        """Return the images whose stem is `stem`, ignoring case, in `directory` or by default in any directory."""
        return self._images_by_directory_and_stem.get((directory, _normalize_stem(stem)), [])

    def find_files(self, *suffixes: str) -> list[Path]:
        """Return the files whose suffix, in lower case, is one of `suffixes`."""
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def get_relative_name(self, path: Path) -> str:
        """Return `path` relative to `root`, or only its file name if it is outside `root`."""
        if path.is_relative_to(self.root):
            return path.relative_to(self.root).as_posix()
        return path.name

    def get_split(self, path: Path) -> str | None:
        """Return the split that the directories between `root` and `path` denote, if any."""
        return infer_split(PurePosixPath(self.get_relative_name(path)).parts[:-1])

    def add_warning(self, message: str, path: Path) -> None:
        """Record the warning `message` for the file at `path`."""
        self.warnings.add(message, self.get_relative_name(path))

    def resolve_image_locally(
        self, label_path: Path, declared_path: str | None, match_label_stem: bool = True
    ) -> Path | None:
        """Resolve the image of a label file without searching other directories. See `resolve_image` for the arguments.

        Returns:
            The image with the same stem and directory as `label_path`, else the one at `declared_path`, else None.
        """
        path_hint = parse_declared_path(declared_path)
        if match_label_stem:
            sibling_images = self.find_images(label_path.stem, label_path.parent)
            if sibling_images:
                return self._select_best_candidate(sibling_images, label_path, path_hint)
        image_path = to_absolute_path(label_path.parent / path_hint)
        if is_image_file(image_path) and image_path.is_file():
            return image_path
        return None

    def resolve_image(self, label_path: Path, declared_path: str | None, match_label_stem: bool = True) -> Path:
        """Resolve the image that a label file annotates.

        Declared paths are often stale, so an image with the stem of the label file takes precedence.

        Args:
            label_path: the label file.
            declared_path: the image path in the label file, from any operating system.
            match_label_stem: whether the format has one label file per image, with the same stem.

        Raises:
            InputError: there is no such image, or several match equally well.
        """
        local_image = self.resolve_image_locally(label_path, declared_path, match_label_stem)
        same_stem_images = self.find_images(label_path.stem) if match_label_stem else []
        if local_image:
            has_label_stem = _normalize_stem(local_image.stem) == _normalize_stem(label_path.stem)
            if has_label_stem or not same_stem_images:
                return local_image

        path_hint = parse_declared_path(declared_path)
        candidates = same_stem_images or self.find_images(path_hint.stem) or self.find_images(path_hint.name)
        if not candidates:
            raise InputError(f"{label_path}: its image {declared_path or label_path.stem} is not in {self.root}.")
        return self._select_best_candidate(candidates, label_path, path_hint)

    def _select_best_candidate(self, candidates: list[Path], label_path: Path, path_hint: PurePosixPath) -> Path:
        if len(candidates) == 1:
            return candidates[0]
        label_split = infer_split([*label_path.parent.parts, *tokenize_name(label_path.stem)])

        def score_candidate(image_path: Path) -> tuple[int, ...]:
            """Return the criteria in order of precedence. Higher is better."""
            return (
                _count_common_prefix(image_path.parts[::-1], path_hint.parts[::-1]),
                _count_common_prefix(image_path.parts, label_path.parts),
                len(set(image_path.parent.parts) & set(label_path.parent.parts)),
                label_split is not None and self.get_split(image_path) == label_split,
                image_path.stem == label_path.stem,
                not IMAGE_DIRECTORY_NAMES.isdisjoint(image_path.parts),
                # Prefer an exported image to the Photoshop document that it came from.
                image_path.suffix.lower() != ".psd",
            )

        best, second_best = sorted(candidates, key=score_candidate, reverse=True)[:2]
        if score_candidate(best) == score_candidate(second_best):
            raise self.create_ambiguity_error(label_path, best, second_best)
        return best

    def create_ambiguity_error(self, label_path: Path, image_path1: Path, image_path2: Path) -> InputError:
        """Return the error for a label file that matches two images equally well."""
        name1 = self.get_relative_name(image_path1)
        name2 = self.get_relative_name(image_path2)
        return InputError(f"{label_path}: matches both {name1} and {name2}. Move or rename one of the images.")


def _count_common_prefix(parts1: Sequence[str], parts2: Sequence[str]) -> int:
    count = 0
    for part1, part2 in zip(parts1, parts2, strict=False):
        if part1 != part2:
            break
        count += 1
    return count
