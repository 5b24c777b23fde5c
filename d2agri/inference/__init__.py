"""Inference: from an image to its `Detections`."""
