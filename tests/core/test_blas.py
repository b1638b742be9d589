"""The process-wide limit on BLAS threads."""

from threadpoolctl import threadpool_info, threadpool_limits

from tldp_core.blas import limit_blas_threads


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_overlapping_limits_last_until_last_exit():
    with threadpool_limits(2):
        initial_counts, first, second = get_thread_counts(), limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert get_thread_counts() == {1}
        assert get_thread_counts() == initial_counts
