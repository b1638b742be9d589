"""The config model of a market's allowed prices, with exact decimal arithmetic."""

from bisect import bisect_left, bisect_right
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from math import ceil, lcm
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from tldp_core.price_grid import PriceGrid, create_ladder_grid, create_step_grid
from tldp_pricing.amounts import scale_amount
from tldp_pricing.config.fields import Amount, ConfigTable, PositiveNumber
from tldp_pricing.schemas import MAX_AMOUNT

MAX_LADDER_SIZE = 10_000
MAX_STEP_COUNT = 10**12
"""The limit on a price divided by the step, which keeps adjacent prices distinct as floats."""
MIN_STEP = 1e-12
DEFAULT_STEP = 0.01
MAX_LIST_PRICE_MULTIPLE = 20
"""A larger relative bound is assumed to be an amount or a percentage."""

Ladder = Annotated[
    tuple[Amount, ...],
    Field(min_length=1, max_length=MAX_LADDER_SIZE),
    AfterValidator(lambda prices: tuple(sorted(set(prices)))),
]


class _RationalGrid(NamedTuple):
    """The price at index `i` is `(offset + i * step) / denominator`. Python rounds that quotient correctly."""

    offset: int
    step: int
    denominator: int
    max_index: int
    lowest_price: float
    highest_price: float


class Prices(ConfigTable):
    """A market's `price` table: either `min` and `max` with an optional `step` and `ending`, or a `ladder`.

    With `relative_to`, `min` and `max` are multiples of each quote's list price. All items then share one grid of
    absolute prices, which is counted from 0, and `get_item_bounds` returns the part that one list price allows.
    """

    min: Amount | None = None
    max: Amount | None = None
    step: PositiveNumber | None = None
    ending: Annotated[Amount, Field(ge=0)] | None = None
    ladder: Ladder | None = None
    relative_to: Literal["list_price"] | None = None

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        if self.relative_to and not (self.min and self.max and 0 < self.min <= self.max <= MAX_LIST_PRICE_MULTIPLE):
            raise ValueError(
                'with relative_to = "list_price", min and max are multiples of the list price, such as 0.7 and 1.3, '
                f"with 0 < min <= max <= {MAX_LIST_PRICE_MULTIPLE}; got min = {self.min} and max = {self.max}"
            )
        if self.ladder:
            if any(value is not None for value in (self.min, self.max, self.step, self.ending)):
                raise ValueError("ladder cannot be combined with min, max, step or ending; remove it or those keys")
        elif self._rational_grid.max_index < 0:
            raise ValueError(f"no price from {self.min} to {self.max} ends in {self.ending}; widen the range")
        return self

    def __eq__(self, other: object) -> bool:
        # pydantic would also compare the cached `grid`, and its numpy array has no truth value.
        return isinstance(other, Prices) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def apply_default_step(self, step: float) -> "Prices":
        """Return these prices with `step` in place of `DEFAULT_STEP`, unless `step`, `ending` or `ladder` is set."""
        if step == DEFAULT_STEP or self.ladder or self.step is not None or self.ending is not None:
            return self
        return Prices(min=self.min, max=self.max, step=step, relative_to=self.relative_to)

    @property
    def bounds(self) -> tuple[float, float]:
        """The range of absolute prices. With a `step` or an `ending`, its endpoints may not be grid prices.

        With `relative_to`, it is the range of the grid that all items share.
        """
        if self.relative_to:
            return self._rational_grid.lowest_price, self._rational_grid.highest_price
        if self.ladder:
            return self.ladder[0], self.ladder[-1]
        if self.min is None or self.max is None:
            raise ValueError("set min and max, such as { min = 10, max = 40 }, or set ladder")
        return self.min, self.max

    @property
    def relative_bounds(self) -> tuple[float, float] | None:
        """The lowest and highest multiple of the list price, or None if `min` and `max` are absolute prices."""
        return (self.min, self.max) if self.relative_to and self.min and self.max else None

    def get_item_bounds(self, list_price: float | None) -> tuple[float, float]:
        """Return the price range of an item with `list_price`; `bounds` if it is None or `relative_to` is not set."""
        if list_price is None or (multiples := self.relative_bounds) is None:
            return self.bounds
        return scale_amount(list_price, multiples[0]), scale_amount(list_price, multiples[1])

    @property
    def highest_price(self) -> float:
        """The highest grid price."""
        return self.get_price(self.grid.size - 1)

    def _compute_step(self) -> Fraction:
        if self.ending is None:
            return Fraction(repr(self.step or DEFAULT_STEP))
        # The default period is the next power of ten: 1 for the ending 0.99, and 10 for 9 or 9.99.
        period = self.step or 10 ** max(Decimal(repr(self.ending)).adjusted() + 1 if self.ending else 0, 0)
        return Fraction(repr(period))

    @cached_property
    def _rational_grid(self) -> _RationalGrid:
        step, ending = self._compute_step(), Fraction(repr(self.ending or 0))
        if self.relative_to:
            min_price, max_price = ending % step or step, min(MAX_STEP_COUNT * step, Fraction(MAX_AMOUNT))
        else:
            min_price, max_price = (Fraction(repr(bound)) for bound in self.bounds)
        if min_price > max_price:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        lowest_price = min_price if self.ending is None else ending + ceil((min_price - ending) / step) * step
        if step < MIN_STEP or max(-min_price, max_price) > MAX_STEP_COUNT * step:
            raise ValueError(
                f"step ({float(step):g}) must be at least {MIN_STEP}, with no price more than {MAX_STEP_COUNT:,} "
                "steps from 0; use a larger step"
            )
        denominator = lcm(lowest_price.denominator, step.denominator)
        max_index = (max_price - lowest_price) // step
        return _RationalGrid(
            offset=int(lowest_price * denominator),
            step=int(step * denominator),
            denominator=denominator,
            max_index=max_index,
            lowest_price=float(lowest_price),
            highest_price=float(lowest_price + max_index * step),
        )

    @cached_property
    def grid(self) -> PriceGrid:
        """The floating-point grid that policies use. Its indices are those of `get_price`."""
        if self.ladder:
            return create_ladder_grid(self.ladder)
        rational = self._rational_grid
        return create_step_grid(rational.lowest_price, rational.step / rational.denominator, rational.max_index + 1)

    def get_price(self, price_index: int) -> float:
        """Return the float nearest to the exact decimal price at `price_index`."""
        if self.ladder:
            return self.ladder[price_index]
        offset, step, denominator, _, _, _ = self._rational_grid
        return (offset + int(price_index) * step) / denominator

    def find_index_range(self, min_price: float | None, max_price: float | None) -> tuple[int, int]:
        """Return the first and last index of the grid prices from `min_price` to `max_price`, inclusive.

        None means unbounded. If no price is in the range, the first index is greater than the last.
        """
        if ladder := self.ladder:
            return (
                0 if min_price is None else bisect_left(ladder, min_price),
                (len(ladder) if max_price is None else bisect_right(ladder, max_price)) - 1,
            )
        offset, step, denominator, max_index, lowest_price, highest_price = self._rational_grid
        first_index, last_index = 0, max_index
        # Float arithmetic finds the nearest index, and the exact price at that index is compared with the bound.
        if min_price is not None and min_price > lowest_price:
            if min_price > highest_price:
                return max_index + 1, max_index
            first_index = int((min_price * denominator - offset) / step + 0.5)
            first_index += (offset + first_index * step) / denominator < min_price
        if max_price is not None and max_price < highest_price:
            if max_price < lowest_price:
                return first_index, -1
            last_index = int((max_price * denominator - offset) / step + 0.5)
            last_index -= (offset + last_index * step) / denominator > max_price
        return first_index, last_index

    def find_item_range(
        self, list_price: float | None, min_price: float | None = None, max_price: float | None = None
    ) -> tuple[int, int]:
        """Return `find_index_range(min_price, max_price)`, restricted to the range of an item with `list_price`."""
        if list_price is None or not self.relative_to:
            return self.find_index_range(min_price, max_price)
        lowest, highest = self.get_item_bounds(list_price)
        return self.find_index_range(
            lowest if min_price is None else max(lowest, min_price),
            highest if max_price is None else min(highest, max_price),
        )
