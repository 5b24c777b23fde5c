"""Data structures shared by labels and predictions. Coordinates are pixels of the upright image."""

from d2agri.structures.detections import Detections
from d2agri.structures.mask import Mask

__all__ = ["Detections", "Mask"]
