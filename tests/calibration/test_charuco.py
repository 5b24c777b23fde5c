import cv2
import numpy as np
import pytest

from d2agri.calibration.charuco import DPI, CameraCalibration
from d2agri.calibration.scale import MM_PER_INCH
from d2agri.data.synthetic.scenes import SyntheticObject, save_scene
from d2agri.io.images import read_image, write_image
from d2agri.structures import Detections, Mask

IMAGE_HEIGHT = 960
IMAGE_WIDTH = 1280
CAMERA_MATRIX = np.array([[1300.0, 0, 639.5], [0, 1300, 479.5], [0, 0, 1]])
BARREL_DISTORTION = np.array([-0.25, 0, 0, 0, 0])
DISTANCE_MM = 370
PAGE_CENTER_MM = (148.5, 105, 0)


def compute_pose(rotation_vector):
    """Return the rotation and translation of the page, with its center on the optical axis."""
    rotation, _ = cv2.Rodrigues(np.array(rotation_vector, float))
    return rotation, np.array([0, 0, DISTANCE_MM]) - rotation @ PAGE_CENTER_MM


def render_page(page, rotation_vector):
    """Render the A4 page through a lens with barrel distortion."""
    rotation, translation = compute_pose(rotation_vector)
    columns, rows = np.meshgrid(np.arange(IMAGE_WIDTH, dtype=float), np.arange(IMAGE_HEIGHT, dtype=float))
    pixels = np.stack([columns, rows], axis=2).reshape(-1, 1, 2)
    rays = cv2.undistortPoints(pixels, CAMERA_MATRIX, BARREL_DISTORTION).reshape(1, -1, 2)
    ray_to_page = np.linalg.inv(np.column_stack([rotation[:, :2], translation]))
    page_pixels = cv2.perspectiveTransform(rays, ray_to_page) * DPI / MM_PER_INCH - 0.5
    sampling_map = page_pixels.reshape(IMAGE_HEIGHT, IMAGE_WIDTH, 2).astype(np.float32)
    blurred_page = cv2.GaussianBlur(page, (0, 0), 1.5)
    return cv2.remap(blurred_page, sampling_map, None, cv2.INTER_LINEAR, borderValue=(200, 200, 200))


def project_polygon(polygon_mm, rotation_vector):
    """Project a (K, 2) polygon on the page to image coordinates."""
    rotation, translation = compute_pose(rotation_vector)
    points = np.pad(polygon_mm, ((0, 0), (0, 1)))
    opencv_points, _ = cv2.projectPoints(points, rotation, translation, CAMERA_MATRIX, BARREL_DISTORTION)
    return opencv_points.reshape(-1, 2) + 0.5


@pytest.fixture
def board_page(run_cli, tmp_path):
    assert run_cli("calibrate", "--board", tmp_path / "board.png").returncode == 0
    return read_image(tmp_path / "board.png")


@pytest.mark.parametrize("extra_rotations", [[], [(-0.3, 0.1, 0), (0, 0.35, 0.1), (0.1, -0.3, 0)]])
def test_calibrate_corrects_lens_distortion_and_tilt(run_cli, read_output, board_page, tmp_path, extra_rotations):
    plane_rotation = (0.3, 0.15, 0.05)
    for index, rotation_vector in enumerate([plane_rotation, *extra_rotations]):
        write_image(tmp_path / f"boards/{index}.png", render_page(board_page, rotation_vector))
    assert run_cli("calibrate", tmp_path / "boards", "--out", tmp_path / "camera.json").returncode == 0

    nuts = [SyntheticObject("nut", x, y, 40, 22, angle=x) for x, y in [(40, 35), (150, 105), (255, 175), (255, 35)]]
    polygons = [project_polygon(nut.polygon, plane_rotation) for nut in nuts]
    masks = [Mask.from_polygons([polygon], IMAGE_HEIGHT, IMAGE_WIDTH) for polygon in polygons]
    labels = Detections.from_masks(masks, [0] * 4, ["nut"], IMAGE_HEIGHT, IMAGE_WIDTH)
    save_scene(tmp_path / "nuts/a.png", np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH, 3), np.uint8), labels)
    save_scene(tmp_path / "nuts/b.png", np.zeros((9, 9, 3), np.uint8), Detections.from_arrays([], [], [], 9, 9))
    (tmp_path / "flat.yaml").write_text("job: count\nthickness: 0")

    options = ["--calibration", tmp_path / "camera.json", "--job", tmp_path / "flat.yaml", "--out", tmp_path / "out"]
    process = run_cli("measure", tmp_path / "nuts", *options)

    assert "b.png: no millimetres: the calibration is for 1280 x 960" in process.stderr
    rows = read_output(tmp_path / "out/objects.csv")
    actual_sizes = np.array([(row["length_mm"], row["width_mm"]) for row in rows], float)
    assert actual_sizes == pytest.approx(np.tile([40, 22], (4, 1)), abs=0.1)
    assert np.ptp([float(row["length_px"]) for row in rows]) > 10  # a constant scale would have failed


@pytest.mark.parametrize(
    ("rotation_vector", "options", "expected_height_mm"),
    [((0.3, 0.15, 0), [], 349.4), ((0, 0, 0), ["--distance-mm", DISTANCE_MM], DISTANCE_MM), ((0, 0, 0), [], None)],
)
def test_calibrate_stores_camera_height_only_with_tilt_or_distance(
    run_cli, board_page, tmp_path, rotation_vector, options, expected_height_mm
):
    write_image(tmp_path / "view.png", render_page(board_page, rotation_vector))

    assert run_cli("calibrate", tmp_path / "view.png", "--out", tmp_path / "camera.json", *options).returncode == 0

    camera_position = CameraCalibration.load(tmp_path / "camera.json").camera
    if expected_height_mm is None:
        assert camera_position is None
    else:
        assert camera_position[2] == pytest.approx(expected_height_mm, rel=0.02)


def test_calibrate_writes_a4_pdf_and_does_not_overwrite_it(run_cli, tmp_path):
    run_cli("calibrate", "--board", tmp_path / "board.pdf")

    assert b"/MediaBox [ 0 0 841.8" in (tmp_path / "board.pdf").read_bytes()
    assert "would be overwritten" in run_cli("calibrate", "--board", tmp_path / "board.pdf").stderr


def test_calibrate_rejects_image_without_board(run_cli, two_image_dataset, tmp_path):
    process = run_cli("calibrate", two_image_dataset, "--out", tmp_path / "camera.json")

    assert "0.png: 0 board corners were detected" in process.stderr


def test_measure_rejects_json_file_that_is_not_a_calibration(run_cli, two_image_dataset, tmp_path):
    process = run_cli("measure", two_image_dataset, "--out", tmp_path, "--calibration", two_image_dataset / "0.json")

    assert "not a file from" in process.stderr
