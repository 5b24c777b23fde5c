"""Access to config values by dotted key, such as "MODEL.NMS.METHOD"."""

import json
from functools import cache
from typing import Any

from detectron2.config import CfgNode, get_cfg


def get_config_value(cfg: CfgNode, key: str) -> Any:
    """Return the value or section at the dotted `key`.

    Raises:
        KeyError: If `key` does not exist.
    """
    node = cfg
    for name in key.split("."):
        node = node[name]
    return node


def set_config_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Set the dotted `key` to `value`, without checking the type of `value` or whether `cfg` is frozen."""
    section_key, _, name = key.rpartition(".")
    section = get_config_value(cfg, section_key) if section_key else cfg
    section[name] = value


def _to_json_value(value: Any) -> Any:
    """Convert tuples to lists, so that `value` compares equal to its counterpart in a stored config."""
    return json.loads(json.dumps(value, default=str))


def flatten_config(node: CfgNode, prefix: str = "") -> dict[str, Any]:
    """Flatten a config or one of its sections.

    Args:
        node: The config or section.
        prefix: Prepended to every key.

    Returns:
        The value of each dotted key, with tuples converted to lists.
    """
    values: dict[str, Any] = {}
    for name, value in node.items():
        if isinstance(value, CfgNode):
            values |= flatten_config(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = _to_json_value(value)
    return values


@cache
def _get_detectron2_defaults() -> dict[str, Any]:
    return flatten_config(get_cfg())


def find_changed_keys(cfg: CfgNode, *names: str, base: CfgNode | None = None) -> list[str]:
    """Find the keys whose values differ from their defaults.

    Args:
        cfg: The config to examine.
        names: Dotted keys and sections to compare. Those that `base` does not have are skipped.
        base: The config that holds the defaults. If None, Detectron2's default config.

    Returns:
        The dotted keys, in the order of `base`.
    """
    defaults = flatten_config(base) if base else _get_detectron2_defaults()
    section_prefixes = tuple(f"{name}." for name in names)
    keys = [key for key in defaults if key in names or key.startswith(section_prefixes)]
    return [key for key in keys if _to_json_value(get_config_value(cfg, key)) != defaults[key]]


def reset_keys(cfg: CfgNode, *names: str) -> None:
    """Restore Detectron2's defaults for the dotted keys and sections in `names`."""
    for key in find_changed_keys(cfg, *names):
        set_config_value(cfg, key, get_config_value(get_cfg(), key))
