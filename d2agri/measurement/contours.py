"""From detections to contours and pixel sizes.

A mask is assumed to cover its instance, apart from spurious components, which are removed first.
"""

from dataclasses import dataclass, replace

import numpy as np

from d2agri.measurement.geometry import ContourSet, ShapeMeasurements
from d2agri.measurement.quality_flags import QualityFlag
from d2agri.structures import Detections, Mask
from d2agri.structures.boxes import find_intersections
from d2agri.structures.mask import label_components
from d2agri.structures.oriented_boxes import OrientedBoxMask

# A component with less than this fraction of the largest component's area is noise...
MIN_COMPONENT_AREA_RATIO = 0.05
# ...unless it has at least this fraction, and an occluding instance separates it from the largest component.
MIN_OCCLUDED_COMPONENT_AREA_RATIO = 0.005
# The fraction of a component that must lie inside the box. Predicted masks leak slightly beyond their boxes.
MIN_FRACTION_INSIDE_BOX = 0.8


@dataclass(frozen=True, eq=False)
class MeasuredInstance:
    """One instance with its contours and sizes.

    Attributes:
        name: class name.
        score: detection score.
        box: (4,) as x1, y1, x2, y2, in pixels.
        mask: the mask without spurious components; or the inscribed ellipse, if the instance has only a box.
        contour_set: the contours of `mask`, in pixels.
        pixel_sizes: measurements in pixels; None for an empty mask.
        flags: the quality flags that apply.
        sizes: measurements in the unit of the scale; None for an empty mask, and if the image has no scale.
    """

    name: str
    score: float
    box: np.ndarray
    mask: Mask
    contour_set: ContourSet
    pixel_sizes: ShapeMeasurements | None
    flags: frozenset[QualityFlag]
    sizes: ShapeMeasurements | None = None

    @property
    def is_truncated(self) -> bool:
        """Whether a part of the instance may lie outside the image, or outside the field of a calibration sheet."""
        return QualityFlag.CUT_BY_EDGE in self.flags

    @property
    def center(self) -> tuple[float, float]:
        """The centroid (x, y) in pixels; the center of the box for an empty mask."""
        if self.pixel_sizes:
            return self.pixel_sizes.x, self.pixel_sizes.y
        x, y = (self.box[:2] + self.box[2:]) / 2
        return x, y

    def with_flags(self, *flags: QualityFlag) -> MeasuredInstance:
        """Return a copy with `flags` added."""
        return replace(self, flags=self.flags.union(flags))


def _compute_fraction_inside_box(component: Mask, box: np.ndarray) -> float:
    rows, columns = np.nonzero(component.pixels)
    pixel_centers = np.column_stack([columns + component.x, rows + component.y]) + 0.5
    is_inside = (pixel_centers >= box[:2]) & (pixel_centers <= box[2:])
    return float(is_inside.all(axis=1).mean())


def _is_separated_by_occlusion(component: Mask, main_component: Mask, neighbors: list[Mask]) -> bool:
    """Return whether `neighbors` cover more than half of the gap between the two components."""
    joint_hull = Mask.union([main_component, component]).compute_convex_hull()
    gap_area = joint_hull.area - main_component.compute_convex_hull().area - component.area
    occluded_area = sum(joint_hull.compute_intersection_area(neighbor) for neighbor in neighbors)
    return 0 < gap_area < 2 * occluded_area


def _belongs_to_instance(component: Mask, main_component: Mask, box: np.ndarray, neighbors: list[Mask]) -> bool:
    """Return whether a secondary component is a part of the instance, and neither noise nor a leak onto a neighbor."""
    if _compute_fraction_inside_box(component, box) < MIN_FRACTION_INSIDE_BOX:
        return False
    if any(2 * component.compute_intersection_area(neighbor) > component.area for neighbor in neighbors):
        return False
    area_ratio = component.area / main_component.area
    if MIN_OCCLUDED_COMPONENT_AREA_RATIO <= area_ratio < MIN_COMPONENT_AREA_RATIO:
        return _is_separated_by_occlusion(component, main_component, neighbors)
    return component.area >= MIN_COMPONENT_AREA_RATIO * main_component.area


def _remove_spurious_components(boxes: np.ndarray, components_per_instance: list[list[Mask]]) -> list[list[Mask]]:
    """Filter the components of N instances.

    Args:
        boxes: (N, 4).
        components_per_instance: N lists, each by descending area.

    Returns:
        N lists, which always retain the largest component.
    """
    if all(len(components) < 2 for components in components_per_instance):
        return components_per_instance

    instance_indices, neighbor_indices, _ = find_intersections(boxes, boxes)
    filtered_components = list(components_per_instance)
    for index, components in enumerate(components_per_instance):
        if len(components) < 2:
            continue
        main_component, *secondary_components = components
        neighbors = []
        for neighbor_index in neighbor_indices[instance_indices == index]:
            if neighbor_index == index or not components_per_instance[neighbor_index]:
                continue
            neighbor = components_per_instance[neighbor_index][0]
            # An instance that contains this one, as a plant contains its leaves, does not count as a neighbor.
            if 2 * main_component.compute_intersection_area(neighbor) < main_component.area:
                neighbors.append(neighbor)
        filtered_components[index] = [main_component] + [
            component
            for component in secondary_components
            if _belongs_to_instance(component, main_component, boxes[index], neighbors)
        ]
    return filtered_components


def extract_contours(detections: Detections, keep_small_components: bool = False) -> list[MeasuredInstance]:
    """Fit contours to all instances, and measure them in pixels.

    Args:
        detections: N instances of one image.
        keep_small_components: disables the removal of spurious components, as is appropriate for ground truth.

    Returns:
        N instances in the order of `detections`, with `sizes` unset.
    """
    masks = detections.get_masks_or_ellipses()
    components_per_instance = [mask.split_components() for mask in masks]
    if not keep_small_components:
        filtered_components = _remove_spurious_components(detections.boxes, components_per_instance)
        for index, components in enumerate(filtered_components):
            if len(components) < len(components_per_instance[index]):
                masks[index] = Mask.union(components)
        components_per_instance = filtered_components

    # Truncation is tested on the filtered masks, and on the box for an instance without a mask.
    has_mask = [mask is not None for mask in detections.masks]
    filtered_masks = [mask if has_mask[index] else None for index, mask in enumerate(masks)]
    is_truncated = replace(detections, masks=filtered_masks).is_truncated().tolist()

    instances = []
    for index, (name, score) in enumerate(zip(detections.names, detections.scores.tolist(), strict=True)):
        components = components_per_instance[index]
        contour_set = ContourSet.from_components(components)
        component_count = len(components)
        if component_count == 1 and len(contour_set.contours) > 1:
            # The loops of one polygon are separate components unless they touch.
            component_count, _ = label_components(masks[index].pixels, connectivity=8)
        flag_conditions = {
            QualityFlag.CUT_BY_EDGE: is_truncated[index],
            QualityFlag.BOX_ONLY: not has_mask[index] or isinstance(masks[index], OrientedBoxMask),
            QualityFlag.NO_OUTLINE: not components,
            QualityFlag.IN_PIECES: component_count > 1,
        }
        instance = MeasuredInstance(
            name=name,
            score=score,
            box=detections.boxes[index],
            mask=masks[index],
            contour_set=contour_set,
            pixel_sizes=contour_set.measure_shape() if components else None,
            flags=frozenset(flag for flag, applies in flag_conditions.items() if applies),
        )
        instances.append(instance)
    return instances
