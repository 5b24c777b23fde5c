"""`InputScaleCache`, with the calls of two threads interleaved."""

from dataclasses import replace

from d2agri.data.synthetic.scenes import SyntheticObject, draw_scene
from d2agri.pipeline.input_scale_cache import MAX_USE_COUNT, InputScaleCache

IMAGE, LABELS = draw_scene(
    [SyntheticObject("nut", 60 + 110 * index, 60, 90, 50, 0, (230, 230, 230), "plain") for index in range(3)], 120, 360
)


def test_verify_detections_uses_entry_that_was_acquired():
    cache = InputScaleCache()
    cache.store_search_result(IMAGE, replace(LABELS, input_scale=1.0))
    entry = cache.acquire_entry(IMAGE)
    incomplete_detections = replace(LABELS[[0]], input_scale=2.0)
    cache.store_search_result(IMAGE, incomplete_detections)

    assert entry.input_scale == 1.0
    assert not cache.verify_detections(entry, IMAGE, incomplete_detections)
    assert cache.verify_detections(cache.acquire_entry(IMAGE), IMAGE, incomplete_detections)


def test_acquire_entry_counts_uses_that_are_not_yet_verified():
    cache = InputScaleCache()
    cache.store_search_result(IMAGE, replace(LABELS, input_scale=1.0))

    entries = [cache.acquire_entry(IMAGE) for _ in range(MAX_USE_COUNT + 1)]

    assert [entry is not None for entry in entries] == [True] * MAX_USE_COUNT + [False]
