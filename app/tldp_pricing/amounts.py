"""Arithmetic on monetary amounts: tax, discounts and other multiples."""

_SIGNIFICANT_DIGITS = 14
"""Enough to distinguish adjacent prices of any price grid, and few enough to discard floating-point error."""


def scale_amount(amount: float, factor: float) -> float:
    """Return `amount` times `factor` without floating-point error, so that 1.1 times 19 equals the price 20.9."""
    return amount if factor == 1 else float(f"{amount * factor:.{_SIGNIFICANT_DIGITS}g}")


def add_tax(net_amount: float, tax_rate: float | None) -> float:
    """Return `net_amount` including tax. A `tax_rate` of None means 0."""
    return scale_amount(net_amount, 1 + tax_rate) if tax_rate else net_amount


def remove_tax(gross_amount: float, tax_rate: float | None) -> float:
    """Return `gross_amount` excluding tax. A `tax_rate` of None means 0."""
    return scale_amount(gross_amount, 1 / (1 + tax_rate)) if tax_rate else gross_amount


def apply_discount(price: float, discount: float | None) -> float:
    """Return `price` reduced by the fraction `discount`. A `discount` of None means 0."""
    return scale_amount(price, 1 - discount) if discount else price
