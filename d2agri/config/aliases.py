"""Detectron2's per-architecture threshold keys, treated as aliases of the keys that all d2agri models share."""

from detectron2.config import CfgNode

from d2agri.config.keys import find_changed_keys, get_config_value, reset_keys, set_config_value

# Maps each alias to its canonical key.
ALIASES = {
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "MODEL.SCORE_FLOOR",
    "MODEL.RETINANET.SCORE_THRESH_TEST": "MODEL.SCORE_FLOOR",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": "MODEL.NMS.THRESHOLD",
    "MODEL.RETINANET.NMS_THRESH_TEST": "MODEL.NMS.THRESHOLD",
}


def resolve_aliases(cfg: CfgNode) -> None:
    """Move the value of each changed alias to its canonical key, and reset the alias. Modifies `cfg` in place."""
    canonical_keys = dict(ALIASES)
    # With GREEDY_FIRST, MODEL.RPN.NMS_THRESH is the threshold of the greedy pass and not an alias.
    if cfg.MODEL.PROPOSAL_GENERATOR.NAME == "SuppressingRPN" and not cfg.MODEL.RPN.GREEDY_FIRST:
        canonical_keys["MODEL.RPN.NMS_THRESH"] = "MODEL.RPN.NMS.THRESHOLD"
    for alias in find_changed_keys(cfg, *canonical_keys):
        set_config_value(cfg, canonical_keys[alias], get_config_value(cfg, alias))
        reset_keys(cfg, alias)


def copy_with_resolved_aliases(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` with its aliases resolved.

    `from_config` methods call this, because a script may set an alias after it has read the config.
    """
    cfg = cfg.clone()
    resolve_aliases(cfg)
    return cfg
