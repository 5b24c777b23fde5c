"""Background threads that compute results ahead of their consumer, in order and with bounded memory."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import repeat

import cv2

# OpenCV reports the cores that this process may use. The upper bound limits memory: each thread holds one image.
DEFAULT_THREAD_COUNT = min(max(cv2.getNumberOfCPUs() // 2, 2), 6)


def prefetch_map[Input, Output](
    function: Callable[[Input], Output],
    inputs: Iterable[Input],
    thread_count: int = DEFAULT_THREAD_COUNT,
    buffer_size: int | None = None,
) -> Generator[Output]:
    """Yield `function(input)` for each input in order, computing the following results on threads.

    An exception from `function` is raised at the position of its input, and ends the iteration. To continue after a
    failed input, catch the exception in `function` and return it as a value. Closing the generator cancels the queued
    calls, and waits only for those that are running.

    Args:
        function: called on a worker thread.
        inputs: consumed lazily on the caller's thread, so it may be infinite.
        thread_count: the number of worker threads.
        buffer_size: the maximum number of inputs submitted ahead of the consumer. Defaults to `thread_count`.
    """
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, inputs, buffersize=buffer_size or thread_count)


def prefetch_iterator[Element](iterator: Iterator[Element], buffer_size: int) -> Generator[Element]:
    """Yield the elements of `iterator`, advancing it on one background thread.

    An exception from `iterator` is raised after all elements that precede it. Closing the generator waits for at most
    one element.

    Args:
        iterator: a sequential source, such as a video decoder. It may be infinite, and must not yield None.
        buffer_size: the maximum number of elements read ahead of the consumer.
    """
    elements = prefetch_map(_get_next_element, repeat(iterator), thread_count=1, buffer_size=buffer_size)
    with closing(elements):
        for element in elements:
            if element is None:
                return
            yield element


def _get_next_element[Element](iterator: Iterator[Element]) -> Element | None:
    return next(iterator, None)
