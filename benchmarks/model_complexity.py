"""Counts the parameters and multiply-adds of each config.

    python benchmarks/model_complexity.py [NAME ...]

NAME is a config, such as `rice/paper`. By default, all `paper` and `fast` configs are counted.
"""

import argparse

import torch
from timing import TableRow, print_table

from d2agri.checkpoint.model_file import build_detector
from d2agri.modeling import read_config
from d2agri.modeling.complexity import count_flops, count_parameters

CLASS_COUNTS = {"pecan": 3, "rice": 1, "seedling": 4, "tomato": 1, "filter_bag": 8}
CONFIG_NAMES = [f"{model_name}/{recipe}" for model_name in CLASS_COUNTS for recipe in ("paper", "fast")]
DEFAULT_INPUT_SIZE = 512  # for the fast configs, which derive their input size from the labels


def measure_complexity(config_name: str) -> TableRow:
    cfg = read_config(config_name, ["MODEL.TIMM.WEIGHTS", "random", "MODEL.DEVICE", "cpu"])
    model_name = config_name.split("/")[0]
    cfg.MODEL.CLASS_NAMES = [str(class_index) for class_index in range(CLASS_COUNTS[model_name])]
    model = build_detector(cfg).eval()
    height = cfg.INPUT.MIN_SIZE_TEST or DEFAULT_INPUT_SIZE
    width = cfg.INPUT.MAX_SIZE_TEST or DEFAULT_INPUT_SIZE
    return {
        "config": config_name,
        "input": f"{height} x {width}",
        "parameters": f"{count_parameters(model):,}",
        "GFLOPs": count_flops(model, torch.zeros(3, height, width)) / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIG_NAMES)
    args = parser.parse_args()
    print_table("Models", map(measure_complexity, args.configs))


if __name__ == "__main__":
    main()
