"""The released import path of `d2agri.ops.reference`, with its earlier function names."""

from d2agri.ops.reference import box_overlap, deform_conv2d, nms, soft_nms
from d2agri.ops.reference import compute_mask_values as mask_values

__all__ = ["box_overlap", "deform_conv2d", "mask_values", "nms", "soft_nms"]
