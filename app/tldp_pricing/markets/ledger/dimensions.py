"""The dimensions by which totals are stored, and the label of a quote in each. Both are stored text.

A quote without a value in a dimension is not stored in it. Every quote has a reason, so that group is the difference
from the totals by reason.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_pricing.config import Covariate
from tldp_pricing.config.text import format_level, normalize_text
from tldp_pricing.markets.definitions import MarketDefinition

REASON_DIMENSION = "reason"
ITEM_DIMENSION = "item_id"
ARM_DIMENSION = "arm"
COVARIATE_PREFIX = "covariates."

_MAX_BIN_COUNT = 12
"""The number of bins that span a numeric covariate's range is at most one more than this."""
_BIN_EDGE_TOLERANCE = 1e-9
"""In bin widths. It puts 0.3 in the bin that starts at 3 times 0.1."""


class Labels(NamedTuple):
    """The group of each row, as an index into `texts`. Rows whose text is None have no value."""

    codes: IntArray
    texts: Sequence[str | None]


def get_covariate_dimension(definition: MarketDefinition, name: str) -> str:
    """Return the dimension of the covariate `name`. It uses the original name, so a rename keeps the totals."""
    return COVARIATE_PREFIX + definition.covariate_histories.get(name, (name,))[0]


def label_values(values: Sequence[Hashable], get_text: Callable[[Any], str | None]) -> Labels:
    """Return the labels of `values`, calling `get_text` once per distinct value."""
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return Labels(np.fromiter(map(codes.__getitem__, values), np.int64, len(values)), list(map(get_text, codes)))


def label_covariate(documents: Sequence[Mapping[str, Any]], name: str, covariate: Covariate) -> Labels:
    """Return the level, `true` or `false`, or numeric interval of the covariate `name` in each of `documents`."""
    values = [document.get(name) for document in documents]
    if covariate.kind == "number":
        return _label_numbers(_parse_numbers(values), *covariate.bounds)
    level_codes, texts = covariate.get_level_codes(), covariate.levels or ("false", "true")

    def get_text(level: str | None) -> str | None:
        code = None if level is None else level_codes.get(normalize_text(level))
        return None if code is None else texts[int(code)]

    # True and 1 are equal as dictionary keys, but they can be different levels.
    levels = [value if value is None or type(value) is str else format_level(value) for value in values]
    return label_values(levels, get_text)


def format_arm_label(arm: str, definitions: Sequence[MarketDefinition]) -> str | None:
    """Return the label of `arm`, an item of `QuoteAttributes.arms`: its first character and the holdout fraction."""
    if not arm:
        return None
    definition_version = int(arm.rpartition("-")[2].partition(".")[0])
    holdout_fraction = definitions[definition_version - 1].holdout
    return f"{arm[0]}:{holdout_fraction!r}" if holdout_fraction else None


def parse_arm_label(label: str) -> tuple[bool, float]:
    """Return whether `label` is of a holdout arm, and the holdout fraction with which its quotes were assigned."""
    return label[0] == "1", float(label[2:])


def get_sort_key(label: str) -> tuple[float, str]:
    """Return a key that sorts numeric intervals by their lower bound, followed by other labels alphabetically."""
    if label.startswith(("[", "(")):
        with suppress(ValueError):
            return float(label[1:].partition(",")[0]), label
    return math.inf, label


def _parse_numbers(values: Sequence[Any]) -> FloatArray:
    """Return NaN for None, and for a value that was stored while the covariate had another type."""
    with suppress(ValueError, OverflowError):
        return np.array(values, np.float64)
    numbers = np.full(len(values), np.nan)
    for index, value in enumerate(values):
        with suppress(TypeError, ValueError, OverflowError):
            numbers[index] = float(value)
    return numbers


def _label_numbers(numbers: FloatArray, min_value: float, max_value: float) -> Labels:
    width = _select_bin_width(min_value, max_value)
    first_bin, last_bin = (math.floor(bound / width + _BIN_EDGE_TOLERANCE) for bound in (min_value, max_value))
    edges = [f"{index * width:.15g}" for index in range(first_bin, last_bin + 2)]
    texts = [f"(-inf, {edges[0]})", *map("[{}, {})".format, edges, [*edges[1:], "inf"]), None]
    clipped_numbers = np.clip(numbers, min_value - 2 * width, max_value + 2 * width)
    codes = np.clip(np.floor(clipped_numbers / width + _BIN_EDGE_TOLERANCE) - first_bin + 1, 0, len(edges))
    return Labels(np.nan_to_num(codes, nan=len(texts) - 1).astype(np.int64), texts)


def _select_bin_width(min_value: float, max_value: float) -> float:
    """Return 1, 2 or 5 times a power of ten. A range of a few whole numbers gets one bin for each."""
    min_width = (max_value - min_value) / _MAX_BIN_COUNT
    if max_value - min_value > 1 and min_value % 1 == max_value % 1 == 0:
        min_width = max(min_width, 1.0)
    power = 10.0 ** math.floor(math.log10(min_width))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= min_width)
