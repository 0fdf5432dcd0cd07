"""`map_parallel` preserves order, nests, honours the thread limit and stops on an exception."""

import threading

import pytest

from reticent.core.threads import get_thread_count, limit_threads, map_parallel


def test_nested_calls_return_results_in_order():
    def compute_row(row):
        return map_parallel(lambda column: (row, column), range(20))

    expected = [[(row, column) for column in range(20)] for row in range(200)]
    assert map_parallel(compute_row, range(200)) == expected


def test_limit_of_one_uses_only_the_calling_thread():
    with limit_threads(1):
        assert set(map_parallel(lambda _: threading.get_ident(), range(50))) == {
            threading.get_ident()
        }


@pytest.mark.skipif(get_thread_count() < 2, reason="needs two threads")
def test_worker_threads_inherit_the_limit():
    barrier = threading.Barrier(2, timeout=30)

    def get_limit(_):
        barrier.wait()
        return get_thread_count()

    with limit_threads(2):
        assert map_parallel(get_limit, range(2)) == [2, 2]


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
def test_exception_propagates_and_cancels_pending_jobs(error_type):
    started_jobs = []

    def raise_error(job):
        started_jobs.append(job)
        raise error_type

    with pytest.raises(error_type):
        map_parallel(raise_error, range(10_000))
    assert len(started_jobs) <= get_thread_count()
