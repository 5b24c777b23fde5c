"""Calibration from a resolution tag, a coin and the printed sheet, with a model that is trained on none of them."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import d2agri
from d2agri import Detections, Mask
from d2agri.calibration.aruco_sheet import PAPER_SIZES_MM, PX_PER_MM, SHEET_LAYOUTS, SheetScale, draw_sheet
from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.io.images import ImageWithMetadata, read_image, read_image_with_metadata
from d2agri.measurement.color import bgr_to_lab
from d2agri.pipeline.inspector import LabelInspector
from tests.synthetic.perspective_scenes import PinholeCamera, project_silhouette, render_perspective_scene

# In pixels.
BEANS = [SyntheticObject("bean", 60 + 80 * index, 60, 56, 32, 40 * index, (200, 215, 225)) for index in range(4)]
COIN = SyntheticObject("coin", 120, 200, 92, 92, 0, (60, 150, 200), "rim")
# In mm on the sheet.
NUT_CENTERS = [(55, 55), (150, 70), (100, 150), (60, 225)]
NUTS = [SyntheticObject("nut", x, y, 30, 20, x + y, (120, 180, 210)) for x, y in NUT_CENTERS]
IMAGE_SIZE = 1000
FOCAL_PX = 1200


def save_with_pillow(path, image, **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)).save(path, **options)


@pytest.fixture
def predict_tagged_scans(run_cli, read_output, tmp_path):
    """Runs `predict` on one image tagged 254, 508 and 72 dpi, and returns the three mean lengths and stderr."""
    image, _ = draw_scene(BEANS, 120, 360)
    for name, dpi in {"a.png": 254, "b.tif": 508, "c.jpg": 72}.items():
        save_with_pillow(tmp_path / "in" / name, image, dpi=(dpi, dpi))

    def predict_scans(*options):
        process = run_cli("predict", "grains", tmp_path / "in", "--out", tmp_path / "out", *options)
        rows = read_output(tmp_path / "out/photos.csv")
        return [row.get("length_mm_mean") for row in rows], process.stderr

    return predict_scans


def test_predict_suggests_but_does_not_use_dpi_tag_by_default(predict_tagged_scans):
    mean_lengths, stderr = predict_tagged_scans()

    assert mean_lengths == [None] * 3
    assert "254, 508 dpi" in stderr
    assert "--dpi file" in stderr


def test_predict_with_dpi_file_uses_each_scanner_tag(predict_tagged_scans):
    mean_lengths, stderr = predict_tagged_scans("--dpi", "file")

    assert [float(length) for length in mean_lengths[:2]] == pytest.approx([5.6, 2.8], rel=0.015)
    assert not mean_lengths[2]
    assert "c.jpg: no millimetres: it has no scanner's resolution tag" in stderr


def test_predict_with_fixed_dpi_gives_no_sizes_for_contradicting_tag(predict_tagged_scans):
    mean_lengths, _ = predict_tagged_scans("--dpi", "254")

    assert [bool(length) for length in mean_lengths] == [True, False, True]


@pytest.mark.parametrize(
    ("options", "expected_message"), [(["--dpi", "0"], "positive number"), (["--dpi", "300", "--sheet"], "only one")]
)
def test_predict_rejects_invalid_dpi_options(run_cli, two_image_dataset, tmp_path, options, expected_message):
    process = run_cli("predict", "grains", two_image_dataset, "--out", tmp_path / "out", *options)

    assert expected_message in process.stderr


def test_read_image_with_metadata_swaps_dpi_of_rotated_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_with_pillow(tmp_path / "a.jpg", np.zeros((20, 40, 3), np.uint8), dpi=(300, 600), exif=exif)

    assert read_image_with_metadata(tmp_path / "a.jpg").dpi == (600, 300)


@pytest.mark.parametrize("model_detects_coin", [True, False])
def test_inspector_takes_scale_from_coin_and_does_not_count_it(
    grains_predictor, make_threshold_predictor, model_detects_coin
):
    predictor = grains_predictor if model_detects_coin else make_threshold_predictor(400)
    plain_beans = [replace(bean, texture="plain") for bean in BEANS]
    image, _ = draw_scene([*plain_beans, COIN], 300, 400)

    result = d2agri.Inspector(predictor, reference="coin=23")(image)

    assert [row["length_mm"] for row in result.rows] == pytest.approx([14] * 4, rel=0.015)
    assert not result.problem


@pytest.mark.parametrize(
    ("discs", "expected_message"),
    [
        ([], "no coin found"),
        ([replace(COIN, x=-10)], "no coin found"),
        ([COIN, replace(COIN, x=280, length=86, width=84, color=(90, 190, 140), texture="grain")], "cannot be told"),
        ([COIN, replace(COIN, x=280, length=150, width=150, color=(220, 220, 220))], "cannot be told"),
        ([replace(BEANS[0], y=200, length=44, width=44)], "cannot be told"),
    ],
    ids=["missing", "truncated", "disc_of_similar_size", "two_distinct_discs", "round_bean"],
)
def test_inspector_gives_no_scale_for_missing_or_ambiguous_coin(grains_predictor, discs, expected_message):
    image, _ = draw_scene(BEANS + discs, 300, 400)

    result = d2agri.Inspector(grains_predictor, reference="coin=23")(image)

    assert expected_message in result.problem
    assert {row["length_mm"] for row in result.rows} == {None}


def test_inspector_rejects_untrained_reference_that_is_not_a_disc(grains_predictor):
    with pytest.raises(d2agri.InputError, match="Only a coin"):
        d2agri.Inspector(grains_predictor, reference="ruler=100")


def make_camera(tilt, azimuth=20):
    return PinholeCamera(tilt, azimuth, distance_mm=420, focal_px=FOCAL_PX, size=(IMAGE_SIZE, IMAGE_SIZE))


def render_empty_sheet(layout, camera):
    return render_perspective_scene(draw_sheet(layout), PX_PER_MM, [], camera)


def project_nuts(layout, camera, thickness):
    """Return the silhouette of each of NUTS, in pixels."""
    projection_matrix = camera.compute_projection_matrix(PAPER_SIZES_MM[layout.paper])
    return [project_silhouette(nut, thickness * nut.width, projection_matrix) for nut in NUTS]


def inspect_silhouettes(image, silhouettes, assumed_thickness, tmp_path, focal_px=None):
    """Measure `silhouettes` as labels, with the scale from the sheet in `image`."""
    masks = [Mask.from_polygons([silhouette], IMAGE_SIZE, IMAGE_SIZE) for silhouette in silhouettes]
    labels = Detections.from_masks(masks, [0] * len(masks), ["nut"], IMAGE_SIZE, IMAGE_SIZE)
    job_path = tmp_path / "job.yaml"
    job_path.write_text(f"job: count\nthickness: {assumed_thickness}")
    inspector = LabelInspector(["nut"], job_path, SheetScale())
    return inspector.inspect("a", None, ImageWithMetadata(image, focal_px=focal_px), labels)


def compute_true_magnification(silhouette, nut, layout, camera):
    """Return the larger factor by which `silhouette`, projected onto the sheet, exceeds the length or width of `nut`.

    It uses the exact camera and brute-force Feret diameters, and none of the code under test.
    """
    sheet_to_image = camera.compute_projection_matrix(PAPER_SIZES_MM[layout.paper])[:, [0, 1, 3]]
    points_mm = cv2.perspectiveTransform(silhouette[None], np.linalg.inv(sheet_to_image))[0]
    angles = np.linspace(0, np.pi, 720)
    feret_diameters = np.ptp(points_mm @ [np.cos(angles), np.sin(angles)], axis=0)
    return max(feret_diameters.max() / nut.length, feret_diameters.min() / nut.width)


@pytest.mark.parametrize(
    ("layout", "tilt", "thickness", "expected_flags"),
    [
        (SHEET_LAYOUTS[0], 0, 1, [False] * 4),
        (SHEET_LAYOUTS[1], 30, 0, [False] * 4),
        (SHEET_LAYOUTS[2], 30, 1, [False, True, True, True]),
        (SHEET_LAYOUTS[3], 18, 0.5, [False] * 4),
    ],
)
def test_sheet_scale_corrects_perspective_and_flags_large_thickness_correction(
    tmp_path, layout, tilt, thickness, expected_flags
):
    camera = make_camera(tilt)
    silhouettes = project_nuts(layout, camera, thickness)
    magnifications = [
        compute_true_magnification(silhouette, nut, layout, camera)
        for silhouette, nut in zip(silhouettes, NUTS, strict=True)
    ]
    assert [magnification > 1.05 for magnification in magnifications] == expected_flags
    # Without a tilt, the sheet does not determine the focal length.
    focal_px = None if tilt else FOCAL_PX

    result = inspect_silhouettes(render_empty_sheet(layout, camera), silhouettes, thickness, tmp_path, focal_px)

    actual_sizes = np.array([(row["length_mm"], row["width_mm"]) for row in result.rows])
    assert actual_sizes == pytest.approx(np.tile([30, 20], (4, 1)), rel=0.005)
    assert not result.problem
    assert ["assumed_thickness" in row["flags"] for row in result.rows] == expected_flags


def test_sheet_scale_skips_thickness_correction_without_camera_position(tmp_path):
    layout = SHEET_LAYOUTS[0]
    camera = make_camera(tilt=2)
    image = render_empty_sheet(layout, camera)
    flat_silhouettes = project_nuts(layout, camera, thickness=0)

    result = inspect_silhouettes(image, flat_silhouettes, assumed_thickness=1, tmp_path=tmp_path)

    assert "camera_height_mm" not in result.row
    assert result.rows[0]["length_mm"] == pytest.approx(30, rel=0.005)


@pytest.mark.parametrize("light", [(0.4, 0.65, 0.9), (0.8, 0.55, 0.4)])
def test_sheet_scale_restricts_count_to_field_and_corrects_color_cast(grains_predictor, light):
    nut_outside_field = replace(NUTS[0], x=-25, y=150)
    nut_on_field_border = replace(NUTS[0], x=172, y=190, angle=0)
    nuts = [*NUTS, nut_outside_field, nut_on_field_border]
    image = render_perspective_scene(draw_sheet(SHEET_LAYOUTS[1]), PX_PER_MM, nuts, make_camera(25), light)
    expected_color = bgr_to_lab(np.array([NUTS[0].color], np.uint8))

    rows = d2agri.Inspector(grains_predictor, sheet=True)(image).rows

    assert sorted(row["cut_by_edge"] for row in rows) == [False] * 4 + [True]
    actual_colors = np.array([(row["lab_l"], row["lab_a"], row["lab_b"]) for row in rows])
    assert np.linalg.norm(actual_colors - expected_color, axis=1).max() < 3


def test_sheet_scale_reports_missing_warped_cropped_or_overexposed_sheet(tmp_path):
    layout = SHEET_LAYOUTS[0]
    image = render_empty_sheet(layout, make_camera(0, azimuth=0))
    silhouettes = project_nuts(layout, make_camera(0), thickness=0)
    row_indices = np.arange(IMAGE_SIZE)
    warped_row_indices = (row_indices + 12 * np.sin(row_indices / 120)).astype(int).clip(0, IMAGE_SIZE - 1)
    images_by_expected_message = {
        "too few": np.zeros_like(image),
        "not flat": image[warped_row_indices],
        "out of view": image[:750],
        "too bright": np.where(image > 90, 255, 0).astype(np.uint8),
    }

    for expected_message, defective_image in images_by_expected_message.items():
        assert expected_message in inspect_silhouettes(defective_image, silhouettes, 0, tmp_path).problem


@pytest.mark.parametrize(("paper", "expected_width_pt"), [("a4", b"595.2"), ("Letter", b"612")])
def test_sheet_command_writes_detectable_page_of_paper_size(run_cli, tmp_path, paper, expected_width_pt):
    for suffix in ("pdf", "png"):
        assert run_cli("sheet", "--paper", paper, "--dark", "--out", tmp_path / f"a.{suffix}").returncode == 0

    assert b"/MediaBox [ 0 0 " + expected_width_pt in (tmp_path / "a.pdf").read_bytes()
    _, calibration = SheetScale().calibrate_image(ImageWithMetadata(read_image(tmp_path / "a.png")))
    assert calibration.field is not None
