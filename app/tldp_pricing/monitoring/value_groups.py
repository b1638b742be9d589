"""Divides the values of a label or a covariate into the groups that an audit compares."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tldp_pricing.config.text import format_level

MAX_GROUPS = 200
_MAX_UNBINNED_NUMBERS = 12
_BIN_QUANTILES = (0.2, 0.4, 0.6, 0.8)


def group_values(values: Sequence[Any]) -> tuple[list[str | None], list[str | None]]:
    """Return the group of each of `values`, and all groups in order. Many distinct numbers form quintiles."""
    present = [value for value in values if value is not None]
    is_numeric = all(type(value) in (int, float) for value in present)
    if is_numeric and len(set(present)) > _MAX_UNBINNED_NUMBERS:
        edges = np.unique(np.quantile(present, _BIN_QUANTILES, method="nearest")).tolist()
        texts = list(map(format_level, edges))
        bins = [f"up to {texts[0]}", *(f"above {a}, up to {b}" for a, b in pairwise(texts)), f"above {texts[-1]}"]
        bin_indices = np.searchsorted(edges, [value or 0 for value in values])
        groups = [None if value is None else bins[index] for value, index in zip(values, bin_indices, strict=True)]
        return groups, [*bins, None]
    groups = [None if value is None else format_level(value) for value in values]
    return groups, [*sorted({group for group in groups if group is not None}, key=float if is_numeric else str), None]
