"""The bound on one customer id's influence on training and on the detectors.

A quote's weight depends only on the customer's earlier outcomes, never on its own, so weighting adds no bias. An id
that many real buyers share keeps full weight, because its outcomes vary.
"""

from collections.abc import Sequence

FULL_WEIGHT_RUN_LENGTH = 10
"""A quote has full weight unless at least this many of the customer's preceding quotes had one and the same outcome."""


def compute_weight(run_length: int | None) -> float:
    """Return the weight of a quote with this stored `run_length`. An endless run has a total weight below 20."""
    return 1.0 if run_length is None else (FULL_WEIGHT_RUN_LENGTH / (run_length + 1)) ** 2


def extend_run_lengths(
    sale_flags: Sequence[bool], known_run_lengths: Sequence[int | None], *, counts_sales: bool
) -> list[int | None]:
    """Return the run lengths to store for those of one customer's quotes that follow `known_run_lengths`.

    `sale_flags` has one entry per quote, oldest first, of which the first have `known_run_lengths`. A run of sales
    counts only with `counts_sales`, because a regular customer of a units or revenue market may buy every time.
    """
    run_lengths: list[int | None] = []
    run_length, run_is_sale = 0, False
    for index, is_sale in enumerate(sale_flags):
        if index < len(known_run_lengths):
            # A stored length also covers earlier quotes. That of the first is unusable: its run's outcome is unknown.
            run_length = (known_run_lengths[index] or run_length) if index else 0
        else:
            is_long_run = run_length >= FULL_WEIGHT_RUN_LENGTH and (counts_sales or not run_is_sale)
            run_lengths.append(run_length if is_long_run else None)
        run_length, run_is_sale = (run_length + 1 if is_sale == run_is_sale else 1), is_sale
    return run_lengths
