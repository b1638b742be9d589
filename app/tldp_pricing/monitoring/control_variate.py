"""The sums for regression adjustment of the lift (CUPED).

A unit's control variate is the profit that the model expected at the baseline price when the unit was first quoted.
It is computed in the same way in both arms, before the unit has seen a price, so it is independent of the arm.
"""

from dataclasses import dataclass

from pydantic import ConfigDict, with_config


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class ControlSums:
    """Fixed-point sums over one arm of the products of the control variate x and the profit y.

    A unit without a control variate has x = 0, and adds nothing. Field names are stored JSON keys.
    """

    x: int = 0
    xx: int = 0
    xy: int = 0
    xxx: int = 0
    xxy: int = 0
    xyy: int = 0

    def add_unit(self, x: int, y: int, sign: int) -> None:
        """Add (`sign` = +1) or remove (`sign` = -1) a unit with the control variate `x` and the profit `y`."""
        signed_x = sign * x
        self.x += signed_x
        self.xx += signed_x * x
        self.xy += signed_x * y
        self.xxx += signed_x * x * x
        self.xxy += signed_x * x * y
        self.xyy += signed_x * y * y

    def compute_power_sum_changes(self, slope: float) -> tuple[int, int, int]:
        """Return the changes in the sums of y, y^2 and y^3 if each y is replaced by y - `slope` * x."""
        return (
            round(-slope * self.x),
            round(slope * (slope * self.xx - 2 * self.xy)),
            round(slope * (slope * (3 * self.xxy - slope * self.xxx) - 3 * self.xyy)),
        )
