"""The immutable results of the pipeline, and their rows in objects.csv and photos.csv."""

from d2agri.results.columns import Row
from d2agri.results.image_result import ImageResult
from d2agri.results.instance_result import Grades, InstanceResult

__all__ = ["Grades", "ImageResult", "InstanceResult", "Row"]
