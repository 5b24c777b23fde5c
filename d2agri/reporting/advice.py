"""Interprets evaluation metrics for users who count and measure, and recommends how to improve them.

In this module, `metrics` is the result of `compute_metrics`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from d2agri.evaluation.error_analysis import ConfusionMatrix
from d2agri.evaluation.metrics import compute_percentage, get_primary_metric

# Error rates, as percentages of the ground-truth objects.
MAX_GOOD_ERROR_PERCENT = 3
MAX_USABLE_ERROR_PERCENT = 10
MAX_NEGLIGIBLE_ERROR_PERCENT = MAX_GOOD_ERROR_PERCENT / 2
# With fewer objects, one error changes a rate by more than a percentage point.
MIN_OBJECTS_FOR_RATES = 100
# With fewer objects, one error can change the conclusion.
MIN_OBJECTS_FOR_CONCLUSION = 30
MAX_LISTED_CONFUSIONS = 3
# A larger AP gain between the last two validations means that training has not converged.
MAX_CONVERGED_AP_GAIN = 1.0
# How far the AP of small objects may be below that of larger ones.
MAX_SMALL_OBJECT_AP_GAP = 15


class _RatingTexts(NamedTuple):
    good: str
    usable: str
    poor: str


_COUNTING_TEXTS = _RatingTexts("Good for counting", "Good for rough counts", "Not yet good for counting")
_CLASSIFICATION_TEXTS = _RatingTexts(
    "it tells the classes apart", "it mostly tells the classes apart", "it often confuses the classes"
)


def _select_rating_text(error_percent: float, texts: _RatingTexts) -> str:
    if error_percent <= MAX_GOOD_ERROR_PERCENT:
        return texts.good
    if error_percent <= MAX_USABLE_ERROR_PERCENT:
        return texts.usable
    return texts.poor


def summarize_metrics(metrics: dict[str, Any]) -> str:
    """Rate the model's counting and classification in one sentence, without a final period."""
    confusion_matrix = ConfusionMatrix(metrics)
    total = confusion_matrix.total
    if not total.gt_count:
        return "These photos have no labelled objects, so they say little about the model"

    # False negatives and false positives can cancel in a count, so their sum is rated instead of the count error.
    detection_error_percent = compute_percentage(total.false_negatives + total.false_positives, total.gt_count)
    text = _select_rating_text(detection_error_percent, _COUNTING_TEXTS)

    detected_count = total.gt_count - total.false_negatives
    if len(confusion_matrix.class_names) > 1 and detected_count > 0:
        class_error_percent = compute_percentage(total.wrong_class, detected_count)
        text += "; " + _select_rating_text(class_error_percent, _CLASSIFICATION_TEXTS)

    if total.gt_count < MIN_OBJECTS_FOR_CONCLUSION:
        text += f" (judged on only {total.gt_count} objects)"
    return text


def generate_findings(metrics: dict[str, Any]) -> Iterator[str]:
    """Yield sentences about the model's count, detection, classification and length errors."""
    confusion_matrix = ConfusionMatrix(metrics)
    total = confusion_matrix.total
    if total.gt_count:
        yield f"Its counts are off by {metrics['count_error']:.1f}%, added up photo by photo."
        text = f"Of {total.gt_count} labelled objects, it gets {total.true_positives} right"
        if len(confusion_matrix.class_names) > 1:
            text += f", gets the class of {total.wrong_class} wrong"
        yield f"{text} and misses {total.false_negatives}."
    yield f"False objects, where nothing is labelled: {total.false_positives}."

    counts_by_class = confusion_matrix.by_class
    for true_class, predicted_class, count in confusion_matrix.confusions[:MAX_LISTED_CONFUSIONS]:
        gt_count = counts_by_class[true_class].gt_count
        yield f"It takes “{true_class}” for “{predicted_class}” in {count} of {gt_count} cases."

    zero_recall_classes = [
        f"“{name}”" for name, counts in counts_by_class.items() if counts.gt_count and not counts.true_positives
    ]
    if zero_recall_classes:
        yield f"It never gets {', '.join(zero_recall_classes)} right."

    if metrics["mask"]:
        median_length_error = metrics["length_error_percent"]["median"]
        if median_length_error is not None:
            yield f"Its median length error, against the labels, is {median_length_error:.1f}%."


def _generate_error_recommendations(confusion_matrix: ConfusionMatrix) -> Iterator[str]:
    """Yield a recommendation for each error type that is not negligible, by descending frequency."""
    total = confusion_matrix.total

    false_negative_text = "Label more photos like the worst ones below."
    if len(confusion_matrix.class_names) > 1:
        counts_by_class = confusion_matrix.by_class
        worst_class = max(counts_by_class, key=lambda name: counts_by_class[name].false_negatives)
        false_negative_text += f" It misses “{worst_class}” most often."
    false_positive_text = (
        "Look at the false objects below. If they are real, the labels lack them; if not, add photos that show "
        "such things without labels."
    )
    candidates = [(total.false_negatives, false_negative_text), (total.false_positives, false_positive_text)]

    if confusion_matrix.confusions:
        true_class, predicted_class, _ = confusion_matrix.confusions[0]
        wrong_class_text = (
            f"Label more of “{true_class}” and “{predicted_class}”. "
            "If a photo cannot tell them apart, merge them with --rename."
        )
        candidates.append((total.wrong_class, wrong_class_text))

    for error_count, text in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if not error_count:
            continue
        if not total.gt_count or compute_percentage(error_count, total.gt_count) > MAX_NEGLIGIBLE_ERROR_PERCENT:
            yield text


def generate_recommendations(metrics: dict[str, Any], validations: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield sentences about how to improve the model, starting with the most effective.

    Args:
        metrics: the metrics of the final model.
        validations: the validation records of its training in chronological order, each with `ap`. May be empty.
    """
    yield from _generate_error_recommendations(ConfusionMatrix(metrics))

    if len(validations) > 1:
        ap_gain = validations[-1]["ap"] - validations[-2]["ap"]
        if ap_gain > MAX_CONVERGED_AP_GAIN:
            yield f"Train for longer, with --minutes: AP rose by {ap_gain:.1f} in the last stretch."

    task, _ = get_primary_metric(metrics)
    metrics_by_size = metrics[task]["by_size"]
    small_ap = metrics_by_size["small"]["ap"]
    larger_ap = metrics_by_size["medium"]["ap"] or metrics_by_size["large"]["ap"]
    if small_ap is not None and larger_ap and small_ap < larger_ap - MAX_SMALL_OBJECT_AP_GAP:
        yield "Take the photos from closer: objects under 32 pixels across do much worse than the others."

    if metrics["objects"] < MIN_OBJECTS_FOR_RATES:
        yield f"Score it on more photos: {metrics['objects']} objects are too few for these figures to be sure."
