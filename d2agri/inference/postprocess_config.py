"""The steps that d2agri adds around a network at inference time."""

import math
from dataclasses import dataclass

from d2agri.checkpoint.metadata import ModelMetadata, RelativeSizes

# Training varies the scale by about this factor, so a model is insensitive to a smaller difference.
SCALE_TOLERANCE = 1.45
MAX_UPSCALE_FACTOR = 2.0


@dataclass(frozen=True)
class ScaleSearchConfig:
    """Parameters of the search for an image's input scale.

    Attributes:
        target_object_size: the median object size to reach, as the square root of a box's area in input pixels.
        size_tolerance: the factor by which the median object size may differ from `target_object_size`.
        max_initial_scale: an upper bound on the scale of the first trial.
        alternative_scale: a second scale to start from, whose result is taken if it has many more objects.
        limit_size_by_mask: limit an object's size by its mask area. This preserves the width of a thin, diagonal
            object, which its box does not show.
        check_for_clusters: if a few detections leave most of the image's detail unexplained, try a larger scale.
        fallback_requires_target_size: if the first trials detect nothing, accept another scale only if its objects
            have the target size. Otherwise any detection is sufficient.
    """

    target_object_size: float
    size_tolerance: float
    max_initial_scale: float = math.inf
    alternative_scale: float | None = None
    limit_size_by_mask: bool = False
    check_for_clusters: bool = False
    fallback_requires_target_size: bool = False


@dataclass(frozen=True)
class TilingConfig:
    """Parameters of tiled inference. Sizes are in input pixels.

    Attributes:
        median_object_size: the square root of the median box's area, which sets the initial overlap of the tiles.
        max_object_size: the longer side of the largest box, which sets their maximum overlap.
        skip_blank_regions: crop each tile to where the image has edges. This can lose objects of very low contrast.
    """

    median_object_size: float
    max_object_size: float
    skip_blank_regions: bool = False


@dataclass(frozen=True)
class PostprocessConfig:
    """The steps around the network, in the order in which they run.

    Every step is off by default. With `PostprocessConfig()`, a `Predictor` resizes the image as the model's config
    says, runs the network once, and returns the detections that reach `min_score`.

    Attributes:
        remove_color_cast: convert an image under strongly colored light to grayscale, for the network only.
        scale_search: search for the input scale at which the objects have the size that the network was trained on.
        tiling: split an input that is too large for one forward pass into overlapping tiles.
        raise_detection_limit: repeat a forward pass with a higher `max_detections` if that truncated its output.
        detect_large_objects: run once more at a quarter of the scale, and add the objects that are too large for the
            first scale. It is skipped if the caller gives a scale.
        refine_contours: move each mask's contour onto the nearest edge in the full-resolution image.
        relative_sizes: redistribute each object's score among its classes, by its size relative to the other objects.
        pool_class_scores: apply `min_score` to the sum of an object's scores over all classes.
        suppress_duplicates: keep one detection of each object, across classes and by mask overlap.
    """

    remove_color_cast: bool = False
    scale_search: ScaleSearchConfig | None = None
    tiling: TilingConfig | None = None
    raise_detection_limit: bool = False
    detect_large_objects: bool = False
    refine_contours: bool = False
    relative_sizes: RelativeSizes | None = None
    pool_class_scores: bool = False
    suppress_duplicates: bool = False

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> PostprocessConfig:
        """Build the config that a model file stores. No other code reads `metadata.any_magnification`."""
        sizes = metadata.sizes
        # A general-purpose model was trained on none of the user's images. Any other model has seen their framing and
        # lighting, and may have been trained on objects of very low contrast.
        is_general_purpose = metadata.any_magnification
        if is_general_purpose:
            scale_search = ScaleSearchConfig(
                target_object_size=sizes.median_object,
                size_tolerance=SCALE_TOLERANCE**0.5,
                max_initial_scale=MAX_UPSCALE_FACTOR,
                limit_size_by_mask=True,
                check_for_clusters=True,
            )
        else:
            scale_search = ScaleSearchConfig(
                target_object_size=sizes.median_object,
                # Objects may exceed the training median by the factor by which the small ones fell below it.
                size_tolerance=max(sizes.median_object / sizes.small_object, SCALE_TOLERANCE),
                alternative_scale=sizes.scale,
                fallback_requires_target_size=True,
            )
        return cls(
            remove_color_cast=is_general_purpose,
            scale_search=scale_search,
            tiling=TilingConfig(sizes.median_object, sizes.largest_object, skip_blank_regions=is_general_purpose),
            raise_detection_limit=True,
            detect_large_objects=is_general_purpose,
            # A model trained on boxes predicts ellipses, which are not near any edge.
            refine_contours=not metadata.from_boxes,
            relative_sizes=metadata.relative_sizes,
            pool_class_scores=metadata.pools_classes,
            suppress_duplicates=True,
        )
