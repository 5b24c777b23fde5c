"""`d2agri explain`: Grad-CAM heatmaps of a model's detections."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from d2agri.checkpoint.model_file import load_model
from d2agri.errors import InputError
from d2agri.inference.grad_cam import GradCam
from d2agri.inference.predictor import resolve_model_path
from d2agri.io.images import read_image, resize_image, write_image
from d2agri.io.sources import list_inputs
from d2agri.utils.output_protection import stage_output_directory
from d2agri.utils.progress import NULL_PROGRESS, Progress

IMAGE_WEIGHT = 0.55
HEATMAP_WEIGHT = 0.45


def explain(
    model: Path,
    inputs: Sequence[Path],
    out: Path,
    stage: str = "res3",
    device: str | None = None,
    progress: Progress = NULL_PROGRESS,
) -> None:
    """Write each image, blended with its Grad-CAM heatmap, to `out`/overlays.

    Args:
        model: a `model.safetensors`, its run directory, or `"grains"`.
        inputs: image files and directories.
        out: the output directory.
        stage: the backbone stage whose activations are shown.
        device: by default, a GPU if there is one.
        progress: receives the progress.
    """
    image_paths = list_inputs(inputs).images
    if not image_paths:
        raise InputError(f"explain requires images, but there are none in {', '.join(map(str, inputs))}.")
    network, cfg, metadata = load_model(resolve_model_path(model), device)
    grad_cam = GradCam(network, cfg, metadata, stage)
    with stage_output_directory(out, "explain", image_paths.values()) as staging_directory:
        for completed_count, (name, image_path) in enumerate(image_paths.items(), start=1):
            image = read_image(image_path)
            overlay_path = staging_directory / "overlays" / f"{name.removesuffix('.jpg')}.jpg"
            write_image(overlay_path, _blend_heatmap(image, grad_cam(image)))
            progress.update("Photos", completed_count / len(image_paths), name)


def _blend_heatmap(image: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Blend a BGR image with an (H, W) heatmap in [0, 1], at the size of the heatmap."""
    colored_heatmap = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_TURBO)
    resized_image = resize_image(image, *heatmap.shape)
    return cv2.addWeighted(resized_image, IMAGE_WEIGHT, colored_heatmap, HEATMAP_WEIGHT, 0)
