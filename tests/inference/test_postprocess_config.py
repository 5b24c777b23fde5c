"""The mapping from a model's stored metadata to its post-processing steps."""

from dataclasses import replace

from d2agri.checkpoint.metadata import ModelMetadata, RelativeSizes, TrainingSizes
from d2agri.inference.postprocess_config import PostprocessConfig, ScaleSearchConfig, TilingConfig

SIZES = TrainingSizes(scale=0.5, median_object=30, small_object=10, largest_object=80)


def test_from_metadata_uses_the_training_scale_of_a_trained_model():
    relative_sizes = RelativeSizes((0.1, -0.1), 0.02)
    metadata = ModelMetadata(sizes=SIZES, relative_sizes=relative_sizes, pools_classes=True)
    expected = PostprocessConfig(
        scale_search=ScaleSearchConfig(30, 3, alternative_scale=0.5, fallback_requires_target_size=True),
        tiling=TilingConfig(30, 80),
        raise_detection_limit=True,
        refine_contours=True,
        relative_sizes=relative_sizes,
        pool_class_scores=True,
        suppress_duplicates=True,
    )
    assert PostprocessConfig.from_metadata(metadata) == expected


def test_from_metadata_enables_the_steps_of_a_general_purpose_model():
    expected = PostprocessConfig(
        remove_color_cast=True,
        scale_search=ScaleSearchConfig(
            30, 1.45**0.5, max_initial_scale=2, limit_size_by_mask=True, check_for_clusters=True
        ),
        tiling=TilingConfig(30, 80, skip_blank_regions=True),
        raise_detection_limit=True,
        detect_large_objects=True,
        refine_contours=True,
        suppress_duplicates=True,
    )
    assert PostprocessConfig.from_metadata(ModelMetadata(sizes=SIZES, any_magnification=True)) == expected


def test_from_metadata_disables_refinement_for_a_model_trained_on_boxes():
    expected = replace(PostprocessConfig.from_metadata(ModelMetadata()), refine_contours=False)
    assert PostprocessConfig.from_metadata(ModelMetadata(from_boxes=True)) == expected


def test_predictor_exposes_the_stored_metadata_as_learned(grains_predictor):
    assert grains_predictor.learned.min_score == grains_predictor.min_score
    assert grains_predictor.postprocess_config == PostprocessConfig.from_metadata(grains_predictor.learned)
