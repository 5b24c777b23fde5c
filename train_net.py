#!/usr/bin/env python
"""Train or evaluate a d2agri model, or a stock Detectron2 model, with Detectron2's usual arguments.

    python train_net.py --config-file configs/pecan/fast.yaml DATASETS.TRAIN images/train OUTPUT_DIR run
    python train_net.py --config-file run/config.yaml --eval-only DATASETS.TEST images/val
    python train_net.py --config-file COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml DATASETS.TRAIN images ...

A dataset is a directory, a registered name, or a tuple of them. --eval-only reports the network's own AP, without
d2agri's post-processing. --num-gpus, --num-machines and torchrun distribute the work over processes, which run on the
CPU if there is no GPU.
"""

import json
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import d2agri.compat  # noqa: F401

# isort: split
from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser

from d2agri.cli.terminal import print_result, terminal_session
from d2agri.config.loading import read_config
from d2agri.data.splits import select_evaluation_split
from d2agri.engine.detectron2_data import read_datasets, run_coco_evaluation
from d2agri.engine.initial_weights import load_trained_model
from d2agri.errors import InputError
from d2agri.inference.backends.torch_backend import TorchBackend
from d2agri.reporting.metrics_page import format_metrics
from d2agri.utils import distributed
from d2agri.utils.progress import Progress
from d2agri.workflows.training import train_from_config


def evaluate_model(cfg: CfgNode) -> None:
    """Score the network on `DATASETS.TEST`, and print the metrics as JSON."""
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty. Set it to a directory of labeled images, or a registered dataset.")
    dataset, _ = select_evaluation_split(read_datasets(cfg.DATASETS.TEST), None)
    model, metadata = load_trained_model(cfg, list(dataset.class_names))
    backend = TorchBackend(model, cfg, metadata, exact=True)
    samples = dataset.with_classes(cfg.MODEL.CLASS_NAMES).samples
    metrics = run_coco_evaluation(backend, samples, Path(cfg.OUTPUT_DIR) / "inference")
    if distributed.is_main_process():
        print_result(json.dumps(metrics))


def train_model(cfg: CfgNode, args: Namespace, progress: Progress, start_time: float) -> None:
    """Train on `DATASETS.TRAIN`, and print the best validation metrics. `start_time` is from `time.monotonic`."""
    if not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Set it to a directory of labeled images, or a registered dataset.")
    train_dataset = read_datasets(cfg.DATASETS.TRAIN)
    val_dataset = read_datasets(cfg.DATASETS.TEST) if cfg.DATASETS.TEST else None
    metrics = train_from_config(
        cfg, train_dataset, val_dataset, Path(cfg.OUTPUT_DIR), args.resume, args.opts, progress, start_time
    )
    if metrics:
        print_result(format_metrics(metrics))


def main(args: Namespace) -> None:
    """Run one process, with the arguments of Detectron2's `default_argument_parser`."""
    start_time = time.monotonic()
    with terminal_session() as progress:
        if not args.config_file:
            raise InputError("--config-file is required, for example configs/pecan/fast.yaml.")
        cfg = read_config(args.config_file, args.opts)
        if args.eval_only:
            evaluate_model(cfg)
        else:
            train_model(cfg, args, progress, start_time)


if __name__ == "__main__":
    args = default_argument_parser(__doc__).parse_args()
    with terminal_session():
        distributed.launch(partial(main, args), args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
