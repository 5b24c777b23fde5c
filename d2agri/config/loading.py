"""Loading of config files, and of KEY VALUE overrides from the command line."""

from collections.abc import Sequence
from pathlib import Path

import detectron2
import yaml
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from d2agri.checkpoint.migrations import upgrade_config_file
from d2agri.config.aliases import resolve_aliases
from d2agri.config.defaults import get_default_config
from d2agri.config.keys import get_config_value
from d2agri.errors import InputError
from d2agri.utils.filesystem import CONFIG_DIRECTORY
from d2agri.utils.yaml_loading import read_untyped_yaml

MODEL_ZOO_CONFIG_DIRECTORY = Path(detectron2.__file__).parent / "model_zoo/configs"

# iopath's telemetry prints a traceback when a file is opened.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)


def is_bundled_config_name(name: str) -> bool:
    """Return whether `name` is exactly the name of a model, such as "rice", or of a config, such as "rice/paper"."""
    config_paths = (path.relative_to(CONFIG_DIRECTORY) for path in CONFIG_DIRECTORY.rglob("*.yaml"))
    config_names = {path.with_suffix("").as_posix() for path in config_paths}
    return name in config_names or f"{name}/fast" in config_names


def find_config(name: str) -> Path:
    """Resolve a config name to a file.

    Args:
        name: In order of precedence: a path, a model such as "rice" (its `fast` config), a bundled config such as
            "rice/paper", or a path within the configs of Detectron2's model zoo.

    Raises:
        InputError: If `name` is none of these.
    """
    candidate_paths = [
        Path(name),
        CONFIG_DIRECTORY / name / "fast.yaml",
        CONFIG_DIRECTORY / f"{name}.yaml",
        MODEL_ZOO_CONFIG_DIRECTORY / name,
    ]
    for path in candidate_paths:
        if path.is_file():
            return path
    model_names = sorted(path.parent.name for path in CONFIG_DIRECTORY.glob("*/fast.yaml"))
    raise InputError(
        f"{name} is neither a config file nor a model name. The models are {', '.join(model_names)}; "
        "NAME/paper selects the config of a model's paper."
    )


def _parse_override(key: str, text: str, current_value: object) -> object:
    """Convert command-line text to what `merge_from_list` requires: a value or Python literal of the key's type."""
    if isinstance(current_value, CfgNode):
        return dict(current_value) | yaml.safe_load(text)
    if isinstance(current_value, str):
        return repr(text)
    if isinstance(current_value, float):
        return float(text)
    if isinstance(current_value, bool):
        return text.capitalize()
    if key.startswith("DATASETS.") and not text.startswith(("(", "[")):
        return (text,)
    return text


def apply_overrides(cfg: CfgNode, overrides: Sequence[str]) -> None:
    """Apply command-line overrides to `cfg` in place, and resolve its aliases.

    Args:
        cfg: The config to modify.
        overrides: Alternating keys and values, such as `["SOLVER.BASE_LR", "0.01", "SOLVER.AMP.ENABLED", "true"]`.

    Raises:
        InputError: If a key does not exist, or its value is missing or has the wrong type.
    """
    if len(overrides) % 2:
        raise InputError(f"Config overrides must be KEY VALUE pairs, got an odd count: {' '.join(overrides)}")
    for key, text in zip(overrides[::2], overrides[1::2], strict=True):
        try:
            value = _parse_override(key, text, get_config_value(cfg, key))
            cfg.merge_from_list([key, value])
        except (KeyError, TypeError) as error:
            raise InputError(f"The config has no setting {key}.") from error
        except (ValueError, AssertionError, yaml.YAMLError) as error:
            raise InputError(f"{key} needs a value like {get_config_value(cfg, key)!r}, got {text!r}.") from error
    resolve_aliases(cfg)


def read_config(name: str | Path, overrides: Sequence[str] = ()) -> CfgNode:
    """Read a config file over the defaults, and apply overrides.

    Args:
        name: A path or config name; see `find_config`.
        overrides: Alternating keys and values; see `apply_overrides`.

    Returns:
        A mutable config with its aliases resolved.

    Raises:
        InputError: If the file is missing or invalid, or an override is invalid.
    """
    cfg = get_default_config()
    path = find_config(str(name))
    # Rejects duplicate keys and oversized documents, which Detectron2's parser accepts.
    read_untyped_yaml(path)
    # Detectron2's own configs are as trusted as its code, and those of RetinaNet evaluate an expression for the anchor
    # sizes. `merge_from_file` is not used, because it would execute code from any file.
    is_trusted = path.resolve().is_relative_to(MODEL_ZOO_CONFIG_DIRECTORY.resolve())
    try:
        content = CfgNode.load_yaml_with_base(str(path), allow_unsafe=is_trusted)
        upgrade_config_file(content)
        cfg.merge_from_other_cfg(CfgNode(content))
    except (yaml.YAMLError, RecursionError, KeyError, ValueError, TypeError, AssertionError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path}: invalid config file ({reason}).") from error
    resolve_aliases(cfg)
    apply_overrides(cfg, overrides)
    return cfg
