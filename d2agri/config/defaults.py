"""The config keys that d2agri adds to Detectron2's, with their default values.

The reference of config keys in the manual is generated from the comment above each key in `add_config`.
"""

from detectron2.config import CfgNode, get_cfg

from d2agri.utils import devices

DEFAULT_SCORE_FLOOR = 0.05


def add_config(cfg: CfgNode) -> None:
    """Add d2agri's keys to a Detectron2 config, in place.

    Args:
        cfg: A config from `detectron2.config.get_cfg()`.
    """
    # Version of the meaning of the keys. A stored config without this key has version 1.
    cfg.SETTINGS_VERSION = 2
    # Keys whose values training derived from the dataset. Fine-tuning derives them again for its own dataset.
    cfg.DERIVED = []

    # ---------------------------------------------------------------------------- #
    # All models
    # ---------------------------------------------------------------------------- #
    # Class names, in the order of their indices. Training sets them from the dataset, together with
    # MODEL.ROI_HEADS.NUM_CLASSES, which every meta-architecture reads.
    cfg.MODEL.CLASS_NAMES = []
    # Score below which the model discards a detection. Discarded detections do not count towards AP either.
    cfg.MODEL.SCORE_FLOOR = DEFAULT_SCORE_FLOOR

    # Per-class non-maximum suppression (NMS) of the final detections.
    cfg.MODEL.NMS = CfgNode()
    # NMS algorithm: "greedy", "fast" (YOLACT's Fast NMS), "soft" (Soft-NMS) or "fusion" (Soft-NMS with box fusion).
    cfg.MODEL.NMS.METHOD = "greedy"
    # Overlap measure of the methods "greedy" and "fast": "iou", "diou" or "ciou".
    cfg.MODEL.NMS.OVERLAP = "iou"
    # Overlap above which a box is suppressed. With linear decay, the IoU above which its score is decayed.
    cfg.MODEL.NMS.THRESHOLD = 0.5
    # Score decay function of the methods "soft" and "fusion": "gaussian" or "linear".
    cfg.MODEL.NMS.DECAY = "gaussian"
    # Width of the Gaussian decay, which multiplies a score by exp(-IoU^2 / SIGMA).
    cfg.MODEL.NMS.SIGMA = 0.5
    # IoU above which the method "fusion" includes a box in the score-weighted mean of the selected box.
    cfg.MODEL.NMS.FUSE_THRESHOLD = 0.7

    # Rescoring of classes by the relative sizes of the objects in an image.
    cfg.MODEL.RELATIVE_SIZES = CfgNode()
    # Whether training estimates the size ratios between classes. They are used only if the classes have fixed sizes
    # and the validation score improves.
    cfg.MODEL.RELATIVE_SIZES.LEARN = False

    # ---------------------------------------------------------------------------- #
    # Backbones
    # ---------------------------------------------------------------------------- #
    # The backbone from the timm library.
    cfg.MODEL.TIMM = CfgNode()
    # Name of the model in timm, optionally followed by the tag of its pretrained weights.
    cfg.MODEL.TIMM.NAME = "mobilenetv3_large_100.ra_in1k"
    # Depth and width arguments of `timm.create_model` that override those of NAME, such as `layers` or `channels`.
    cfg.MODEL.TIMM.ARGS = CfgNode(new_allowed=True)
    # Initial backbone weights: "pretrained", "random" or the path of a file.
    cfg.MODEL.TIMM.WEIGHTS = "pretrained"
    # Whether to freeze the parameters and statistics of the batch normalization layers. Ignored with random weights.
    cfg.MODEL.TIMM.FREEZE_NORM = False
    # Number of parallel copies of the backbone. Each has its own weights, and their outputs are summed.
    cfg.MODEL.TIMM.BRANCHES = 1
    # Stages whose blocks get a CBAM attention module, from "res2" to "res5".
    cfg.MODEL.TIMM.CBAM_STAGES = []
    # Stages whose blocks get deformable convolutions, from "res2" to "res5".
    cfg.MODEL.TIMM.DEFORM_STAGES = []
    # Interval between deformable blocks within a stage. The first block of the stage is always deformable.
    cfg.MODEL.TIMM.DEFORM_EVERY = 1
    # Whether the deformable convolutions are modulated (DCNv2).
    cfg.MODEL.TIMM.DEFORM_MODULATED = True
    # Stochastic depth: the probability that a training step skips a residual block of a ResNet.
    cfg.MODEL.TIMM.SKIP_BLOCKS = 0.0
    # Whether a bottleneck block has its stride in the first 1x1 convolution, as the ResNets of Detectron2's model zoo
    # do, instead of the 3x3 convolution.
    cfg.MODEL.TIMM.STRIDE_IN_1X1 = False

    # The Darknet backbone.
    cfg.MODEL.DARKNET = CfgNode()
    # Number of residual blocks in each of the five stages. The default is Darknet-53.
    cfg.MODEL.DARKNET.BLOCKS = [1, 2, 8, 8, 4]
    # Number of output channels of the stem. Each stage doubles it.
    cfg.MODEL.DARKNET.WIDTH = 32

    # ---------------------------------------------------------------------------- #
    # Feature pyramids and anchors
    # ---------------------------------------------------------------------------- #
    # Number of pyramid levels above P5. `build_timm_fpn_backbone` adds at most one, by max pooling.
    cfg.MODEL.FPN.EXTRA_LEVELS = 0
    # Whether the recursive FPN applies atrous spatial pyramid pooling to its feedback.
    cfg.MODEL.FPN.ASPP = True
    # First stage of the recursive FPN's second backbone. Earlier stages reuse the features of the first backbone.
    cfg.MODEL.FPN.FEEDBACK_FROM = "res2"
    # Whether training fits SIZES and ASPECT_RATIOS to the range of the ground-truth boxes.
    cfg.MODEL.ANCHOR_GENERATOR.FIT = False

    # ---------------------------------------------------------------------------- #
    # YOLACT
    # ---------------------------------------------------------------------------- #
    # The YOLACT meta-architecture.
    cfg.MODEL.YOLACT = CfgNode()
    # Pyramid levels that the prediction head is applied to.
    cfg.MODEL.YOLACT.IN_FEATURES = ["p3", "p4", "p5", "p6", "p7"]
    # An anchor is negative below the first IoU, positive from the second, and ignored in between.
    cfg.MODEL.YOLACT.IOU_THRESHOLDS = [0.4, 0.5]
    # Box regression loss: "smooth_l1" or "ciou".
    cfg.MODEL.YOLACT.BOX_LOSS = "smooth_l1"
    # Number of prototype masks.
    cfg.MODEL.YOLACT.PROTOTYPES = 32
    # Pyramid level from which the prototypes are computed.
    cfg.MODEL.YOLACT.PROTO_FEATURE = "p3"
    # Output channels of each 3x3 convolution of the prototype network. An entry of 0 is a 2x bilinear upsampling.
    cfg.MODEL.YOLACT.PROTO_DIMS = [256, 256, 256, 0, 256]
    # Maximum number of positive anchors per image that are sampled for the mask loss.
    cfg.MODEL.YOLACT.MASKS_PER_PHOTO = 100
    # If positive, the mask loss is computed on a grid of MASK_POINTS x MASK_POINTS input pixels over each box, with
    # interpolated logits. If 0, it is computed at the resolution of the prototypes.
    cfg.MODEL.YOLACT.MASK_POINTS = 0
    # Whether to train with the auxiliary semantic segmentation loss.
    cfg.MODEL.YOLACT.SEMANTIC_LOSS = True
    # Whether to multiply mask scores by a predicted mask IoU, as YOLACT++ does.
    cfg.MODEL.YOLACT.RESCORE = False

    # ---------------------------------------------------------------------------- #
    # YOLOv3
    # ---------------------------------------------------------------------------- #
    # The YOLOv3 meta-architecture.
    cfg.MODEL.YOLO = CfgNode()
    # Nine (width, height) pairs in input pixels, smallest first. If empty, training clusters the ground-truth boxes.
    cfg.MODEL.YOLO.ANCHORS = []
    # An object is assigned to its best anchor, and also to every anchor whose shape IoU with it exceeds this value.
    cfg.MODEL.YOLO.EXTRA_ANCHOR_IOU = 1.0
    # Activation function of the neck and of the Darknet backbone, by its name in timm.
    cfg.MODEL.YOLO.ACTIVATION = "mish"
    # Number of channels of the neck at strides 8, 16 and 32.
    cfg.MODEL.YOLO.NECK_DIMS = [128, 256, 512]
    # Number of alternating 1x1 and 3x3 convolutions at each level of the neck. Must be odd.
    cfg.MODEL.YOLO.NECK_CONVS = 5
    # Box regression loss: "mse" or "ciou".
    cfg.MODEL.YOLO.BOX_LOSS = "mse"
    # Objectness loss: "mse" or "bce".
    cfg.MODEL.YOLO.OBJECTNESS_LOSS = "mse"
    # Initial bias of the objectness logits. The default corresponds to a probability of 0.01.
    cfg.MODEL.YOLO.FIRST_OBJECTNESS = -4.6

    # ---------------------------------------------------------------------------- #
    # ProduceRCNN
    # ---------------------------------------------------------------------------- #
    # Non-maximum suppression of the region proposals.
    cfg.MODEL.RPN.NMS = CfgNode()
    # NMS algorithm: "greedy" or "fast" within each pyramid level, or "soft" or "fusion" across all levels.
    cfg.MODEL.RPN.NMS.METHOD = "greedy"
    # Overlap measure of the methods "greedy" and "fast": "iou", "diou" or "ciou".
    cfg.MODEL.RPN.NMS.OVERLAP = "iou"
    # Overlap above which a proposal is suppressed. With linear decay, the IoU above which its score is decayed.
    cfg.MODEL.RPN.NMS.THRESHOLD = 0.7
    # Score decay function of the methods "soft" and "fusion": "gaussian" or "linear".
    cfg.MODEL.RPN.NMS.DECAY = "gaussian"
    # Width of the Gaussian decay, which multiplies a score by exp(-IoU^2 / SIGMA).
    cfg.MODEL.RPN.NMS.SIGMA = 0.5
    # IoU above which the method "fusion" includes a proposal in the score-weighted mean of the selected proposal.
    cfg.MODEL.RPN.NMS.FUSE_THRESHOLD = 0.7
    # Objectness below which inference discards a proposal. It also discards proposals that are smaller than
    # MODEL.PROPOSAL_GENERATOR.MIN_SIZE.
    cfg.MODEL.RPN.SCORE_FLOOR = 0.0
    # Whether to run greedy NMS at MODEL.RPN.NMS_THRESH before the method of MODEL.RPN.NMS.
    cfg.MODEL.RPN.GREEDY_FIRST = False
    # Pyramid level from which a box of 224 x 224 pixels is pooled.
    cfg.MODEL.ROI_BOX_HEAD.CANONICAL_LEVEL = 4
    # Whether to average each box with the bounding box of its mask's largest connected component. Applies to every
    # model that predicts masks.
    cfg.MODEL.ROI_BOX_HEAD.REFINE_BY_MASK = False
    # Maximum number of foreground regions per image that are sampled for the mask loss.
    cfg.MODEL.ROI_MASK_HEAD.MASKS_PER_PHOTO = 128
    # Margin by which a mask may extend beyond each edge of its box, as a fraction of the box size.
    cfg.MODEL.ROI_MASK_HEAD.MARGIN = 0.0
    # Losses of the boundary branch of BoundaryMaskHead: "bce", "dice" or both.
    cfg.MODEL.ROI_MASK_HEAD.BOUNDARY_LOSSES = ["bce", "dice"]

    # ---------------------------------------------------------------------------- #
    # Input
    # ---------------------------------------------------------------------------- #
    # Width and height of a training crop, in pixels. If 0, training derives it from the dataset, as it does for
    # INPUT.MIN_SIZE_TEST, INPUT.MAX_SIZE_TEST, SOLVER.IMS_PER_BATCH and TEST.DETECTIONS_PER_IMAGE.
    cfg.INPUT.CROP_SIZE = 0
    # Lower bound of a derived CROP_SIZE, in pixels.
    cfg.INPUT.MIN_CROP_SIZE = 192
    # Size in input pixels to which derived test sizes scale the median object. If 0, it is derived from the dataset.
    cfg.INPUT.TARGET_OBJECT_SIZE = 40
    # Whether to resize images to a square of INPUT.MAX_SIZE_TEST, without preserving the aspect ratio.
    cfg.INPUT.STRETCH = False

    # Data augmentation during training.
    cfg.INPUT.AUGMENT = CfgNode()
    # Range of the random scale factor.
    cfg.INPUT.AUGMENT.SCALE = [0.7, 1.4]
    # Maximum rotation in either direction, in degrees.
    cfg.INPUT.AUGMENT.ROTATION = 180.0
    # Whether to flip images at random, along the axis that INPUT.RANDOM_FLIP selects.
    cfg.INPUT.AUGMENT.MIRROR = True
    # Probability of copy-paste augmentation, which pastes copies of objects with masks so that they touch others.
    cfg.INPUT.AUGMENT.PASTE = 0.0
    # Maximum brightness offset in either direction, in 8-bit gray levels.
    cfg.INPUT.AUGMENT.BRIGHTNESS = 20.0
    # Maximum deviation of the contrast factor from 1.
    cfg.INPUT.AUGMENT.CONTRAST = 0.3
    # Maximum deviation of the saturation factor from 1.
    cfg.INPUT.AUGMENT.SATURATION = 0.2
    # Maximum hue rotation in either direction, in degrees.
    cfg.INPUT.AUGMENT.HUE = 3.0
    # Probability of converting an image to grayscale.
    cfg.INPUT.AUGMENT.GREY = 0.0
    # Probability of blurring an image.
    cfg.INPUT.AUGMENT.BLUR = 0.1
    # Probability of adding noise to an image.
    cfg.INPUT.AUGMENT.NOISE = 0.0

    # ---------------------------------------------------------------------------- #
    # Solver and validation
    # ---------------------------------------------------------------------------- #
    # Optimizer: "sgd" or "adamw".
    cfg.SOLVER.OPTIMIZER = "sgd"
    # Factor on the learning rate of the backbone.
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0
    # Factor on the learning rate of deformable convolutions, in addition to BACKBONE_LR_FACTOR.
    cfg.SOLVER.DEFORM_LR_FACTOR = 1.0
    # Time budget in minutes. If positive, the schedule spans this time instead of SOLVER.MAX_ITER iterations. If both
    # are 0, training derives the budget from the dataset and the device.
    cfg.SOLVER.MINUTES = 0.0
    # Whether to validate and save an exponential moving average (EMA) of the weights.
    cfg.SOLVER.AVERAGE_WEIGHTS = False
    # Maximum L2 norm of all gradients together. 0 disables this clipping.
    cfg.SOLVER.MAX_GRADIENT_NORM = 0.0
    # Number of evenly spaced validations during training. TEST.EVAL_PERIOD takes precedence if it is positive.
    cfg.TEST.VALIDATIONS = 5
    # Whether validation searches for the input scale, as `d2agri predict` does. The search makes validation about ten
    # times slower for a model with low scores.
    cfg.TEST.SEARCH_SCALE = True

    # ---------------------------------------------------------------------------- #
    # Training within a time budget
    # ---------------------------------------------------------------------------- #
    # Overrides that replace a paper's recipe if SOLVER.MINUTES is positive. Each has the layout of a config.
    cfg.SHORT_RECIPE = CfgNode()
    # Overrides that apply to every run with a time budget.
    cfg.SHORT_RECIPE.ALWAYS = CfgNode(new_allowed=True)
    # Additional overrides for a backbone with pretrained weights.
    cfg.SHORT_RECIPE.PRETRAINED = CfgNode(new_allowed=True)
    # Additional overrides for a backbone with random weights.
    cfg.SHORT_RECIPE.RANDOM = CfgNode(new_allowed=True)


def get_default_config() -> CfgNode:
    """Return a new config with Detectron2's and d2agri's defaults, set to run on a GPU if one is usable."""
    cfg = get_cfg()
    add_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if devices.get_gpu_count() else "cpu"
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
    return cfg
