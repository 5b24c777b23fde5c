"""Construction of a model with the weights that MODEL.WEIGHTS names, for training or for evaluation."""

from pathlib import Path

from detectron2.config import CfgNode

from d2agri.checkpoint.metadata import ModelMetadata
from d2agri.checkpoint.model_file import build_detector, is_model_file, load_weights, read_model
from d2agri.checkpoint.model_zoo import (
    adapt_config_to_weights,
    apply_zoo_conventions,
    get_local_path,
    load_matching_weights,
    read_weights,
)
from d2agri.config.validation import fill_test_sizes
from d2agri.engine.auto_config import copy_derived_keys
from d2agri.modeling.meta_arch.detector import Detector
from d2agri.utils.progress import Progress


def _inherit_zoo_conventions(cfg: CfgNode, trained_cfg: CfgNode) -> None:
    """A model that was initialized from the model zoo keeps the zoo's input conventions."""
    if trained_cfg.MODEL.TIMM.STRIDE_IN_1X1:
        apply_zoo_conventions(cfg)


def build_initial_model(cfg: CfgNode, progress: Progress) -> Detector:
    """Build the model that training starts from, and load MODEL.WEIGHTS if it is set.

    Class-dependent layers are initialized anew if the number of classes differs.

    Args:
        cfg: modified in place if the weights need other input conventions.
        progress: receives messages about changed keys and unmatched weights.
    """
    if not cfg.MODEL.WEIGHTS:
        return build_detector(cfg)
    path = get_local_path(cfg.MODEL.WEIGHTS)
    if is_model_file(path):
        trained_cfg, _, weights = read_model(path)
        _inherit_zoo_conventions(cfg, trained_cfg)
        model = build_detector(cfg)
        load_weights(model, weights, path, allow_new_classes=True)
        return model

    weights = read_weights(path)
    config_message = adapt_config_to_weights(cfg, weights)
    if config_message:
        progress.log_message(config_message)
    model = build_detector(cfg)
    load_message = load_matching_weights(model, weights, cfg.MODEL.WEIGHTS)
    progress.log_message(load_message)
    return model


def load_trained_model(cfg: CfgNode, class_names: list[str]) -> tuple[Detector, ModelMetadata]:
    """Build the model that `train_net.py --eval-only` evaluates. Every weight must be present and match.

    Args:
        cfg: completed in place with the values that training derived. MODEL.WEIGHTS defaults to the model file in
            OUTPUT_DIR.
        class_names: used if neither the weights file nor `cfg` names the classes.

    Returns:
        The model and its metadata. A file of weights only gets the default metadata.
    """
    cfg.MODEL.WEIGHTS = cfg.MODEL.WEIGHTS or str(Path(cfg.OUTPUT_DIR) / "model.safetensors")
    path = get_local_path(cfg.MODEL.WEIGHTS)
    if is_model_file(path):
        trained_cfg, metadata, weights = read_model(path)
        _inherit_zoo_conventions(cfg, trained_cfg)
        copy_derived_keys(cfg, trained_cfg, metadata)
        model = build_detector(cfg)
        load_weights(model, weights, path)
        return model, metadata

    cfg.MODEL.CLASS_NAMES = cfg.MODEL.CLASS_NAMES or class_names
    fill_test_sizes(cfg)
    model = build_detector(cfg)
    load_matching_weights(model, read_weights(path), path, strict=True)
    # The scale search needs the training object sizes, which are unknown.
    cfg.TEST.SEARCH_SCALE = False
    return model, ModelMetadata()
