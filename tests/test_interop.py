import runpy
from pathlib import Path

import numpy as np
import supervision
import torch
from detectron2.structures import Boxes, Instances, PolygonMasks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import d2agri
from d2agri.data.synthetic.scenes import generate_nut_scene


def test_from_instances_inverts_to_instances():
    _, expected = generate_nut_scene(0)

    actual = d2agri.from_instances(d2agri.to_instances(expected), expected.class_names)

    assert actual.names == expected.names
    assert np.allclose(actual.boxes, expected.boxes)
    assert np.array_equal(actual.full_masks(), expected.full_masks())


def test_from_instances_accepts_empty_instances():
    _, labels = generate_nut_scene(0)

    assert len(d2agri.from_instances(d2agri.to_instances(labels[:0]), labels.class_names)) == 0


def test_from_instances_reads_ground_truth_fields():
    instances = Instances(
        (10, 12),
        gt_boxes=Boxes(torch.tensor([[2.0, 2, 8, 6]])),
        gt_classes=torch.tensor([1]),
        gt_masks=PolygonMasks([[np.array([2.0, 2, 8, 2, 8, 6, 2, 6])]]),
    )

    actual = d2agri.from_instances(instances, ["a", "b"])

    assert actual.names == ["b"]
    assert actual.masks[0].area == 24
    assert actual.width == 12


def test_to_supervision_masks_are_drawn_by_mask_annotator():
    image, labels = generate_nut_scene(0)

    annotated_image = supervision.MaskAnnotator(opacity=1).annotate(image.copy(), d2agri.to_supervision(labels))

    changed_pixels = (annotated_image != image).any(axis=2)
    assert np.array_equal(changed_pixels, labels.full_masks().any(axis=0))


def test_train_writes_losses_and_metrics_that_tensorboard_reads(trained_run_directory):
    events = EventAccumulator(str(trained_run_directory / "tensorboard")).Reload()

    mask_losses = [event.value for event in events.Scalars("train/loss_mask")]
    assert mask_losses[-1] < mask_losses[0] / 2
    assert events.Scalars("val/mask_ap50")[-1].value > 90


def test_stock_detectron2_example_prints_expected_box_count(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/stock_detectron2.py"))

    assert capsys.readouterr().out == "10 of 100 boxes kept\n"
