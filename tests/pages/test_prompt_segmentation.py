"""Box and point prompts, with the real prompt model."""

import numpy as np
import pytest

from d2agri import InputError, Mask
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene, save_scene
from d2agri.inference.prompts import PromptSegmenter
from d2agri.workflows.box_segmentation import outline


def compute_iou(mask_a, mask_b):
    return mask_a.compute_intersection_area(mask_b) / Mask.union([mask_a, mask_b]).area


def test_outline_and_predict_mask_segment_objects_in_window_of_large_image(tmp_path, monkeypatch):
    nuts = [
        SyntheticObject("nut", 900, 500, 36, 14, 40, (170, 190, 210)),
        SyntheticObject("nut", 990, 560, 40, 18, 130, (170, 190, 210)),
    ]
    image, labels = draw_scene(nuts, 700, 1200)
    gt_masks = list(labels.masks)
    labels.masks[:] = [None, None]
    save_scene(tmp_path / "boxes/0.png", image, labels)
    # The workflow shares this segmenter, so the model is loaded and the window is encoded only once.
    segmenter = PromptSegmenter()
    monkeypatch.setattr("d2agri.workflows.box_segmentation.PromptSegmenter", lambda *arguments: segmenter)

    dataset, segmented_count = outline(tmp_path / "boxes", tmp_path / "out")
    assert segmented_count == 2
    assert (tmp_path / "out/0.json").exists()
    for actual_mask, gt_mask in zip(dataset.samples[0].labels.masks, gt_masks, strict=True):
        assert compute_iou(actual_mask, gt_mask) > 0.75
    with pytest.raises(InputError, match="exists already"):
        outline(tmp_path / "boxes", tmp_path / "boxes")

    window = segmenter.prepare_window("0.png", image, labels.boxes[0], 600)
    assert window.size.tolist() == [512, 512]
    point_mask = segmenter.predict_mask(window, np.array([990.0, 560.0]))
    assert compute_iou(point_mask, gt_masks[1]) > 0.75
