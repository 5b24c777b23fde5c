"""Matching of points between two frames."""

import numpy as np
import scipy  # Its submodules load on first use, which saves runs without tracking half a second.


def associate_points(
    predicted_points: np.ndarray, observed_points: np.ndarray, max_distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Match points one to one, minimizing the sum of their squared relative distances.

    Args:
        predicted_points: (M, 2).
        observed_points: (N, 2).
        max_distances: (M,) the gating radius around each predicted point.

    Returns:
        The (K,) indices of the matched predicted points, and the (K,) indices of their observed points.
    """
    distances = scipy.spatial.distance.cdist(predicted_points, observed_points)
    costs = np.minimum(distances / max_distances[:, None], 1) ** 2
    predicted_indices, observed_indices = scipy.optimize.linear_sum_assignment(costs)
    is_within_gate = costs[predicted_indices, observed_indices] < 1
    return predicted_indices[is_within_gate], observed_indices[is_within_gate]
