import threading
from contextlib import closing
from itertools import count, islice

import pytest

from d2agri.io.prefetch import prefetch_iterator, prefetch_map

TIMEOUT_SECONDS = 30


def test_prefetch_map_keeps_input_order_when_calls_finish_out_of_order():
    second_finished = threading.Event()

    def finish_second_first(index):
        if index == 0:
            assert second_finished.wait(TIMEOUT_SECONDS)
        second_finished.set()
        return index

    actual = list(prefetch_map(finish_second_first, range(5), thread_count=2))

    assert actual == [0, 1, 2, 3, 4]


def test_prefetch_map_consumes_only_buffer_size_inputs_ahead():
    inputs = count()

    with closing(prefetch_map(str, inputs, thread_count=2, buffer_size=3)) as outputs:
        assert list(islice(outputs, 10)) == [str(index) for index in range(10)]

    assert next(inputs) == 10 + 3


def test_prefetch_map_raises_exception_after_preceding_results():
    outputs = prefetch_map(int, ["1", "2", "invalid", "4"])

    assert list(islice(outputs, 2)) == [1, 2]
    with pytest.raises(ValueError, match="invalid"):
        next(outputs)


def test_prefetch_iterator_yields_all_elements_including_falsy_ones():
    assert list(prefetch_iterator(iter(range(40)), buffer_size=4)) == list(range(40))


def test_prefetch_iterator_raises_exception_after_preceding_elements():
    def generate_until_failure():
        yield from range(3)
        raise OSError("truncated")

    elements = prefetch_iterator(generate_until_failure(), buffer_size=16)

    assert list(islice(elements, 3)) == [0, 1, 2]
    with pytest.raises(OSError, match="truncated"):
        next(elements)


def test_prefetch_iterator_cancels_queued_reads_of_infinite_source_when_closed():
    read_indices = []
    read_threads = set()

    def generate_slowly():
        for index in count():
            read_indices.append(index)
            read_threads.add(threading.current_thread())
            threading.Event().wait(0.02)
            yield index

    buffer_size = 200
    with closing(prefetch_iterator(generate_slowly(), buffer_size)) as elements:
        assert next(elements) == 0

    assert len(read_indices) < buffer_size
    (read_thread,) = read_threads
    assert not read_thread.is_alive()
