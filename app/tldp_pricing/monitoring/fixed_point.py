"""Fixed-point amounts for running totals.

Integer sums are exact, so subtracting an amount of any magnitude restores the previous total.
"""

FIXED_POINT_SCALE = 10**9
"""Fixed-point units per currency unit."""


def to_fixed_point(amount: float) -> int:
    """Convert `amount` from currency units to the nearest fixed-point integer."""
    integer_part = int(amount)
    return integer_part * FIXED_POINT_SCALE + round((amount - integer_part) * FIXED_POINT_SCALE)


def from_fixed_point(total: float) -> float:
    """Convert `total` from fixed-point units to currency units."""
    return total / FIXED_POINT_SCALE
