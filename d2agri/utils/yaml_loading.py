"""Strict loading of user-written YAML files, with ruamel.yaml.

Untagged scalars are loaded as strings, so that class names such as `no` and `0.10` are preserved, and no value depends
on the YAML version. Callers convert them. Duplicate keys, deep nesting and excessive alias expansion are rejected.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.resolver import VersionedResolver

from d2agri.errors import InputError
from d2agri.utils.filesystem import read_text

MAX_DEPTH = 20
# The number of nodes that expanding all aliases may add to a document.
MAX_ALIASED_VALUES = 100_000


class _NullOnlyResolver(VersionedResolver):
    """Resolves each untagged scalar as a string, unless it is null."""

    def add_version_implicit_resolver(self, version: Any, tag: Any, regexp: Any, first: Any) -> None:
        if tag == "tag:yaml.org,2002:null":
            super().add_version_implicit_resolver(version, tag, regexp, first)


def read_settings_yaml(path: Path) -> Any:
    """Read a settings file that contains numbers.

    Returns:
        Nested dicts and lists of strings, with None for null and empty values.

    Raises:
        InputError: for the errors of `read_untyped_yaml`, for a non-standard tag, and for a decimal comma.
    """
    return _load_document(path, "safe", reject_decimal_commas=True)


def read_untyped_yaml(path: Path) -> Any:
    """Read a file that another tool may have written. Tags are ignored, so no code is executed.

    Returns:
        Nested dicts and lists of strings, or None for an empty file.

    Raises:
        InputError: for invalid YAML, a duplicate key, or a document that exceeds `MAX_DEPTH` or `MAX_ALIASED_VALUES`.
    """
    return _load_document(path, "base", reject_decimal_commas=False)


def _load_document(path: Path, loader_type: str, reject_decimal_commas: bool) -> Any:
    yaml = YAML(typ=loader_type, pure=True)
    yaml.Resolver = _NullOnlyResolver
    yaml.max_depth = MAX_DEPTH + 1  # ruamel.yaml counts a scalar as a level.
    yaml.composer.warn_double_anchors = False
    text = read_text(path)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        _validate_alias_expansion(path, root)
        if reject_decimal_commas:
            _validate_no_decimal_commas(path, root)
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError as error:
        raise InputError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels.") from error
    except DuplicateKeyError as error:
        raise InputError(f"{path}: {_describe_duplicate_key(root, error)}. Remove one.") from error
    except (YAMLError, AssertionError) as error:  # An unknown %YAML version fails an assertion.
        raise InputError(f"{path}: not plain YAML ({' '.join(str(error).split())}).") from error


def _get_children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    if isinstance(node, SequenceNode):
        return node.value
    return []


def _walk_nodes(root: Node) -> Iterator[tuple[Node, Node | None]]:
    """Yield each node with its parent, in document order. Aliases are expanded, so a recursive one never ends."""
    stack: list[tuple[Node, Node | None]] = [(root, None)]
    while stack:
        node, parent = stack.pop()
        yield node, parent
        stack.extend((child, node) for child in reversed(_get_children(node)))


def _validate_alias_expansion(path: Path, root: Node) -> None:
    visited_ids: set[int] = set()
    aliased_count = 0
    for node, _ in _walk_nodes(root):
        if id(node) not in visited_ids:
            visited_ids.add(id(node))
            continue
        # Counting the children as they are pushed also bounds the stack of `_walk_nodes`.
        aliased_count += len(_get_children(node))
        if aliased_count > MAX_ALIASED_VALUES:
            raise InputError(f"{path}: its aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values.")


def _describe_duplicate_key(root: Node, error: DuplicateKeyError) -> str:
    """Name the key and both of its lines. The exception has only the positions of the mapping and the second key."""
    duplicate, mapping = next(pair for pair in _walk_nodes(root) if pair[0].start_mark is error.problem_mark)
    keys = _get_children(mapping or root)[::2]
    original = next((key for key in keys if key.value == duplicate.value), duplicate)
    lines = f"{original.start_mark.line + 1} and {duplicate.start_mark.line + 1}"
    return f"{duplicate.value} is given twice, on lines {lines}"


def _is_split_number(left: Node, right: Node) -> bool:
    """Return whether two nodes are integers with only a comma between them."""
    is_adjacent = right.start_mark.index == left.end_mark.index + 1
    return is_adjacent and re.fullmatch(r"-?\d+,\d+", f"{left.value},{right.value}") is not None


def _find_decimal_comma_candidates(node: Node, parent: Node | None) -> list[tuple[Node, Node]]:
    """Return the pairs of consecutive children that may be the integer and fractional parts of one number.

    `[45,40,35]` is three numbers, but `[22, 20, 18,5]`, `[18,5]` and `{broken: 2,5}` contain a decimal comma.
    """
    if isinstance(node, MappingNode):
        # The fractional part is parsed as a key without a value.
        return [
            (value, next_key) for (_, value), (next_key, next_value) in pairwise(node.value) if not next_value.value
        ]
    pairs = list(pairwise(_get_children(node)))
    has_spaces = any(right.start_mark.index > left.end_mark.index + 1 for left, right in pairs)
    # A pair inside a sequence is a point, as in `[[18,5], [30,7]]`.
    is_point = isinstance(parent, SequenceNode)
    has_one_decimal_digit = len(pairs) == 1 and len(pairs[0][1].value) == 1
    if has_spaces or (has_one_decimal_digit and not is_point):
        return pairs
    return []


def _validate_no_decimal_commas(path: Path, root: Node) -> None:
    for node, parent in _walk_nodes(root):
        for left, right in _find_decimal_comma_candidates(node, parent):
            if _is_split_number(left, right):
                raise InputError(
                    f"{path}, line {left.start_mark.line + 1}: {left.value},{right.value} looks like a decimal comma. "
                    f"Write {left.value}.{right.value}; or, for two numbers, put a space after the comma."
                )
