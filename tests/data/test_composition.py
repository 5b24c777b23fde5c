import cv2
import numpy as np
import pytest

from d2agri import InputError
from d2agri.data.dataset import read_dataset
from d2agri.data.synthetic.canvas import CopyPasteCanvas, Cutout, Shadow
from d2agri.data.synthetic.class_directories import label_class_directories
from d2agri.data.synthetic.foreground_extraction import erase_objects, segment_foreground
from d2agri.data.synthetic.lighting import generate_smooth_noise
from d2agri.data.synthetic.procedural_scenes import generate_procedural_scene
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.evaluation.matching import match_detections
from d2agri.io.images import write_image
from d2agri.structures.mask import label_components
from d2agri.workflows.composition import compose

RED = (40, 40, 220)
BLUE = (230, 120, 40)


def draw_separated_beans(color, extra_objects=()):
    """Return the image and labels of four separated beans on a gray background, plus `extra_objects`."""
    beans = [SyntheticObject("bean", 50 + 70 * index, 60, 44 + index, 26, 35 * index, color) for index in range(4)]
    return draw_scene([*beans, *extra_objects], 200, 320, background=(150, 150, 150))


def compute_mask_overlap(mask1, mask2):
    return mask1.compute_intersection_area(mask2) / max(mask1.area, mask2.area)


@pytest.fixture
def class_directories(tmp_path):
    """Two classes of four beans each. The red image also has two touching beans, a coin and a truncated bean."""
    touching_beans = [
        SyntheticObject("bean", 70, 140, 46, 26, 0, RED),
        SyntheticObject("bean", 100, 160, 46, 26, 70, RED),
    ]
    coin = SyntheticObject("coin", 230, 145, 64, 64, 0, (40, 40, 40), "plain")
    truncated_bean = SyntheticObject("bean", 318, 150, 46, 26, 0, RED)
    red_image, _ = draw_separated_beans(RED, [*touching_beans, coin, truncated_bean])
    blue_image, _ = draw_separated_beans(BLUE)
    write_image(tmp_path / "in/红 bean/a.png", red_image)
    write_image(tmp_path / "in/blue/b.png", blue_image)
    return tmp_path / "in"


def test_segment_foreground_ignores_illumination_gradient_and_shadows():
    image, labels = draw_separated_beans(RED)
    illumination = np.linspace(0.5, 1.1, 320)[:, None]

    masks = segment_foreground((image * illumination).astype(np.uint8))

    assert len(masks) == 4
    for gt_mask in labels.masks:
        assert max(compute_mask_overlap(mask, gt_mask) for mask in masks) > 0.92
    # No red remains after erasing these masks.
    assert np.ptp(erase_objects(image, masks).astype(int), axis=2).max() <= 3


def test_segment_foreground_keeps_hole_of_washer():
    image = np.full((120, 120, 3), 220, np.uint8)
    cv2.circle(image, (60, 60), 30, (60, 60, 60), thickness=16)

    (washer,) = segment_foreground(image)

    assert washer.area == pytest.approx(2 * np.pi * 30 * 17, rel=0.1)


def test_label_class_directories_excludes_and_reports_clusters_truncated_objects_and_coins(class_directories):
    dataset = label_class_directories(class_directories)

    assert [sample.labels.names for sample in dataset.samples] == [["blue"] * 4, ["红 bean"] * 4]
    assert [len(sample.crowds) for sample in dataset.samples] == [0, 2]
    assert sorted(dataset.warnings.locations_by_message.values()) == [["红 bean/a.png"], ["红 bean/a.png"] * 2]


def test_compose_is_determined_by_seed(class_directories, tmp_path):
    annotations = {}
    for name, seed in {"first": 0, "same_seed": 0, "other_seed": 1}.items():
        compose(class_directories, tmp_path / name, 12, seed)
        annotations[name] = (tmp_path / name / "annotations.json").read_text()

    assert annotations["same_seed"] == annotations["first"]
    assert annotations["other_seed"] != annotations["first"]


def test_compose_writes_both_splits_with_disjoint_masks_of_correct_class(class_directories, tmp_path):
    compose(class_directories, tmp_path / "out", 12, 0)

    dataset = read_dataset(tmp_path / "out")
    assert len(dataset.select_splits("train").samples) == 10
    assert len(dataset.select_splits("val").samples) == 2
    assert dataset.warnings.format_lines() == []
    for sample in dataset.samples:
        blue, _, red = cv2.split(cv2.imread(str(sample.image_source)))
        for name, mask in zip(sample.labels.names, sample.labels.masks, strict=True):
            is_blue = (blue > red)[mask.window][mask.pixels]
            assert (is_blue == (name == "blue")).mean() > 0.9
        assert sample.labels.full_masks().sum(axis=0).max() == 1


def test_compose_extracts_instances_from_labeled_dataset(two_image_dataset, tmp_path, run_cli):
    process = run_cli("compose", two_image_dataset, "--scenes", 4, "--out", tmp_path)

    assert "3 nut" in process.stdout
    assert read_dataset(tmp_path).class_names == ("coin", "nut")


def test_compose_rejects_output_directory_inside_input(class_directories):
    with pytest.raises(InputError, match="is inside"):
        compose(class_directories, class_directories / "scenes")


def test_compose_rejects_class_without_instances(class_directories, tmp_path):
    write_image(class_directories / "empty/c.png", np.full((50, 50, 3), 99, np.uint8))

    with pytest.raises(InputError, match="class 'empty'"):
        compose(class_directories, tmp_path / "out")


def test_compose_rejects_textured_background(run_cli, tmp_path):
    rng = np.random.default_rng(0)
    foliage = np.dstack([generate_smooth_noise(rng, (300, 400), 25) * 40 + level for level in (60, 130, 70)])
    write_image(tmp_path / "in/tomato/0.png", foliage.clip(0, 255).astype(np.uint8))

    process = run_cli("compose", tmp_path / "in", "--out", tmp_path / "out")

    assert process.returncode == 1
    assert "0.png: its background is not plain" in process.stderr


def test_paste_cutout_forms_one_cluster_and_respects_max_occlusion():
    rng = np.random.default_rng(0)
    source_image, source_labels = draw_separated_beans(RED)
    source_mask = source_labels.masks[0]
    cutout = Cutout.from_mask(source_image, source_mask)
    background = np.zeros((400, 400, 3), np.uint8)
    canvas = CopyPasteCanvas.from_background(background, ("bean",), max_occlusion=0.3, shadow=Shadow())

    for _ in range(120):
        canvas.paste_cutout(cutout.transform_randomly(rng, scale=1), rng, touching=True)

    labels = canvas.labels
    visible_fractions = [mask.area / source_mask.area for mask in labels[~labels.is_truncated()].masks]
    assert len(visible_fractions) > 10
    assert 0.67 < min(visible_fractions) < 0.95

    is_labeled = labels.full_masks().any(axis=0)
    is_red = canvas.image[..., 2] > 80
    assert (is_labeled != is_red).sum() < 0.05 * is_labeled.sum()

    cluster_count, _ = label_components(cv2.dilate(is_labeled.view(np.uint8), np.ones((5, 5))), connectivity=8)
    assert cluster_count == 1


def test_bundled_model_has_high_f1_score_on_held_out_procedural_scenes(grains_predictor):
    true_positive_count = 0
    prediction_count = 0
    gt_count = 0
    for index in range(10):
        # The training scenes are seeded with [0, index].
        image, labels = generate_procedural_scene(np.random.default_rng([1, index]))
        detections = grains_predictor(image)
        true_positive_count += np.count_nonzero(match_detections(detections, labels) >= 0)
        prediction_count += len(detections)
        gt_count += len(labels)

    assert 2 * true_positive_count / (prediction_count + gt_count) > 0.8
