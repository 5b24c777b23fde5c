"""Defect rates with confidence intervals, and their comparison with limits."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Z_95 = 1.959964
# A rate represents a sample only if at least this fraction of its grains could be rated.
MIN_RATED_FRACTION = 0.95


class Rate(NamedTuple):
    """A rate by count and by area, in percent, with 95% intervals. The field names are keys of summary.json.

    The estimates are None if too few grains could be rated. `certain` is whether the interval excludes the limit.
    """

    rate: str
    percent: float | None = None
    low_95: float | None = None
    high_95: float | None = None
    percent_by_area: float | None = None
    low_95_by_area: float | None = None
    high_95_by_area: float | None = None
    limit: float | None = None
    result: Literal["pass", "fail"] | None = None
    certain: bool | None = None


def compute_wilson_interval(proportion: float, trial_count: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a binomial proportion."""
    center = proportion + Z_95**2 / (2 * trial_count)
    radius = Z_95 * (proportion * (1 - proportion) / trial_count + Z_95**2 / (4 * trial_count**2)) ** 0.5
    denominator = 1 + Z_95**2 / trial_count
    return max((center - radius) / denominator, 0), min((center + radius) / denominator, 1)


def _estimate_percent(values: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """Return the weighted mean of `values` in [0, 1], and the bounds of its 95% interval, in percent.

    The interval is Wilson's, at the effective sample size: the number of Bernoulli trials whose mean has the same
    variance. For unweighted binary values, that is the number of grains.
    """
    mean = float(np.average(values, weights=weights))
    variance = float(((weights * (values - mean)) ** 2).sum() / weights.sum() ** 2)
    effective_size = mean * (1 - mean) / variance if variance > 1e-12 else len(values)
    low, high = compute_wilson_interval(mean, effective_size)
    return 100 * mean, 100 * low, 100 * high


def compute_rate(
    name: str, values: np.ndarray, areas: np.ndarray, population_size: int, limit: float | None, area_only: bool
) -> Rate:
    """Estimate one rate, and compare it with its limit.

    Args:
        values: (N,) in [0, 1] for each measured grain, or NaN where it could not be rated.
        areas: (N,) in any one unit.
        population_size: the number of grains that should have been rated, at least N.
        limit: in percent. It applies to the rate by area, which approximates the rate by mass.
        area_only: reports the estimate by area in place of the one by count.
    """
    is_rated = ~np.isnan(values)
    rated_count = int(is_rated.sum())
    if rated_count == 0 or rated_count / population_size < MIN_RATED_FRACTION:
        return Rate(name, limit=limit)

    by_area = _estimate_percent(values[is_rated], areas[is_rated])
    by_count = by_area if area_only else _estimate_percent(values[is_rated], np.ones(rated_count))
    rate = Rate(name, *by_count, *by_area)
    if limit is None:
        return rate
    percent, low, high = by_area
    return rate._replace(limit=limit, result="pass" if percent <= limit else "fail", certain=not low <= limit < high)


def compute_outcome(rates: Sequence[Rate]) -> tuple[bool | None, str]:
    """Return `Verdict.passed` and `Verdict.outcome` for these rates."""
    limited_rates = [rate for rate in rates if rate.limit is not None]
    if not limited_rates:
        return None, "no limits are set"

    failed_rates = [rate for rate in limited_rates if rate.result == "fail"]
    if failed_rates:
        outcome = "the {scope} fails on " + ", ".join(rate.rate for rate in failed_rates)
        is_certain = any(rate.certain for rate in failed_rates)
    elif all(rate.result == "pass" for rate in limited_rates):
        outcome = "the {scope} passes"
        is_certain = all(rate.certain for rate in limited_rates)
    else:
        return False, "the {scope} cannot pass without that"
    if not is_certain:
        outcome += ", but too few grains were measured to be sure"
    return not failed_rates, outcome
