import pytest

from d2agri.workflows.training import train

# A small R-CNN trains on its 64 best proposals. Without MODEL.RPN.SCORE_FLOOR, inference would pass it hundreds of
# proposals unlike those.
OVERFIT_OVERRIDES = """
SOLVER.OPTIMIZER adamw  SOLVER.BASE_LR 0.004  SOLVER.LR_SCHEDULER_NAME WarmupCosineLR  SOLVER.MAX_ITER 150
SOLVER.MAX_GRADIENT_NORM 10  TEST.VALIDATIONS 1  MODEL.FPN.NORM BN  MODEL.RPN.SCORE_FLOOR 0.05
INPUT.AUGMENT.SCALE [1.0,1.0]  INPUT.AUGMENT.ROTATION 0  INPUT.AUGMENT.MIRROR false  INPUT.AUGMENT.HUE 0
INPUT.AUGMENT.GREY 0  INPUT.AUGMENT.SATURATION 0  INPUT.AUGMENT.CONTRAST 0
"""


@pytest.mark.parametrize("paper", ["pecan", "rice", "seedling", "tomato", "filter_bag"])
def test_train_overfits_small_paper_model_to_two_images(paper, two_image_dataset, small_model_overrides, tmp_path):
    config_name = f"{paper}/paper"
    overrides = small_model_overrides(config_name) + OVERFIT_OVERRIDES.split()
    metrics = train(two_image_dataset, tmp_path / "run", two_image_dataset, config_name, settings=overrides)
    assert metrics["box"]["ap50"] > 95
    if paper != "tomato":  # YOLOv3 predicts no masks.
        assert metrics["mask"]["ap50"] > 95
