"""Compiled operators for the CPU and CUDA. They need torch, but not Detectron2."""

from d2agri.ops._deform_conv import deform_conv2d
from d2agri.ops._deform_layer import DeformConv2d
from d2agri.ops._masks import assemble_masks
from d2agri.ops._nms import nms, nms_padded
from d2agri.ops._soft_nms import soft_nms, soft_nms_padded

__all__ = ["DeformConv2d", "assemble_masks", "deform_conv2d", "nms", "nms_padded", "soft_nms", "soft_nms_padded"]
