"""The ground truth of a simulated market: its traffic, its customers and their expected profit at each price."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit, wrightomega

HOURS_PER_DAY, HOURS_PER_WEEK = 24, 168
VALUATION_SCALE = 3.0
"""The scale of the logistic noise in a customer's valuation."""
MEAN_VALUATION = 21.0
RETURNING_CUSTOMER_DAYS = 5
"""The number of returning customers is the traffic of this many days."""
SEASON_DAYS = 120
"""The period of the covariate `days_to_event`, which counts down to 0."""
HOLIDAY_DAYS = (4, 17)
"""The first day of the annual holidays and the first day after them, counted from the start of a simulation."""
SHOCK_CORRELATION = 0.5
"""The correlation between the shocks of consecutive days."""

COVARIATE_DECLARATIONS = {
    "basket": "{ min = 0, max = 100 }",
    "channel": '{ levels = ["web", "app"] }',
    "income": "{ min = 0, max = 500000, optional = true }",
    "previous_orders": "{ min = 0, max = 50 }",
    "hour": "{ min = 0, max = 24 }",
    "weekday": "{ min = 0, max = 6 }",
    "days_to_event": f"{{ min = 0, max = {SEASON_DAYS} }}",
}


@dataclass(frozen=True)
class MarketSpec:
    """A market and its integration.

    Attributes:
        steps_per_day: The number of quote batches per day, which is also the resolution of the time to an alarm.
        conversion: The mean demand per quote at a price far below the valuation: a probability in a `purchase`
            market, and otherwise a number of units.
        heterogeneity: Multiplies the effect of the covariates on the valuation.
        hidden_effect: The valuation is higher or lower by this amount for a reason that no covariate contains.
        baseline_ratio: `baseline_price` divided by the optimal price for the mean customer.
        has_informed_baseline: Each request sends that customer's optimal price, which includes `hidden_effect`.
        has_complete_feedback: The checkout reports no-sale outcomes in addition to sales.
        max_delay_hours: The maximum time between a quote and its feedback.
        cycle_amplitude: The relative amplitude of the daily plus the weekly cycle of the conversion and the customer
            mix. The traffic has larger cycles.
        has_calendar: Conversion is 60% lower at night, 50% lower at weekends and twice as high in the annual holidays.
            The history then has timestamps, and covers more than a year.
        shock_deviation: The standard deviation of the logarithm of a random daily factor on the conversion.
        coupon_fraction: The fraction of orders whose revenue is 10% to 25% below the price.
    """

    quotes_per_day: int = 100
    steps_per_day: int = 4
    outcome: str = "purchase"
    conversion: float = 0.6
    heterogeneity: float = 1.0
    hidden_effect: float = 0.0
    covariate_names: tuple[str, ...] = ("basket", "channel")
    history_row_count: int = 3000
    holdout: float = 0.2
    baseline_ratio: float | None = 0.85
    has_informed_baseline: bool = False
    has_complete_feedback: bool = False
    silence: str = "no_sale"
    window_hours: float = 0.5
    max_delay_hours: float = 0.0
    cycle_amplitude: float = 0.0
    has_calendar: bool = False
    shock_deviation: float = 0.0
    returning_fraction: float = 0.0
    coupon_fraction: float = 0.0
    seed: int = 0

    @property
    def cost(self) -> float:
        return 0.0 if self.outcome == "revenue" else 8.0

    @property
    def price_range(self) -> tuple[float, float]:
        return (6.0, 36.0) if self.outcome == "revenue" else (10.0, 40.0)

    @property
    def baseline_price(self) -> float | None:
        if self.baseline_ratio is None:
            return None
        return round(self.baseline_ratio * float(compute_optimal_prices(self, MEAN_VALUATION)), 1)

    @property
    def step_hours(self) -> float:
        return HOURS_PER_DAY / self.steps_per_day


@dataclass(slots=True)
class Visit:
    """One quote request. `valuation` is the median of the visitor's valuation; a crawler has a `conversion` of 0."""

    customer_id: str | None
    covariates: dict[str, float | str | None]
    valuation: float
    conversion: float
    is_crawler: bool = False


def compute_optimal_prices(spec: MarketSpec, valuations):
    """Return the prices that maximize the expected profit, from the closed form for logistic demand."""
    markups = VALUATION_SCALE * (1 + wrightomega((valuations - spec.cost) / VALUATION_SCALE - 1))
    return np.clip(spec.cost + markups, *spec.price_range)


def compute_demand(visits: list[Visit], prices):
    """Return the purchase probability or the mean number of units of each of `visits` at `prices`."""
    valuations, conversions = np.array([(visit.valuation, visit.conversion) for visit in visits]).reshape(-1, 2).T
    return conversions * expit((valuations - prices) / VALUATION_SCALE)


def sample_units(spec: MarketSpec, rng, demand):
    """Sample the number of units sold for each element of `demand`."""
    return (rng.random(len(demand)) < demand).astype(int) if spec.outcome == "purchase" else rng.poisson(demand)


def sample_visit_count(spec: MarketSpec, rng, hour: float) -> int:
    """Sample the traffic of the step that starts at `hour`."""
    daily_factor = 1 - 3 * spec.cycle_amplitude * np.cos(2 * np.pi * (hour - 3) / HOURS_PER_DAY)
    weekly_factor = 1 + 1.5 * spec.cycle_amplitude * np.sin(2 * np.pi * hour / HOURS_PER_WEEK)
    return int(rng.poisson(spec.quotes_per_day / spec.steps_per_day * daily_factor * weekly_factor))


def sample_visits(spec: MarketSpec, rng, hours, id_prefix: str) -> list[Visit]:
    """Sample one visit for each element of `hours`. The id of a new customer starts with `id_prefix`."""
    count = len(hours)
    # Per customer: the quantiles of the basket, the channel, the hidden effect and the income.
    quantiles, customer_ids = rng.random((count, 4)), [f"{id_prefix}-{index}" for index in range(count)]
    for index in np.flatnonzero(rng.random(count) < spec.returning_fraction):
        # Squaring skews the visit frequencies: a few customers return very often.
        customer_index = int(rng.random() ** 2 * RETURNING_CUSTOMER_DAYS * spec.quotes_per_day)
        customer_ids[index] = f"returning-{customer_index}"
        quantiles[index] = np.random.default_rng([spec.seed, customer_index]).random(4)
    mix_factors = _compute_cycle_factors(spec, hours, phase=1.0)
    baskets, is_app = 100 * quantiles[:, 0] ** (1 / mix_factors), quantiles[:, 1] < 0.4 * mix_factors
    incomes = 40_000 * (quantiles[:, 3] / (1 - quantiles[:, 3])) ** 0.5  # log-logistic, with infinite variance
    columns = {
        "basket": baskets.round(2),
        "channel": np.where(is_app, "app", "web"),
        "income": np.where(rng.random(count) < 0.2, None, incomes.round()),
        "previous_orders": rng.negative_binomial(0.3, 0.15, count),
        "hour": np.floor(hours % HOURS_PER_DAY),
        "weekday": hours // HOURS_PER_DAY % 7,
        "days_to_event": -(hours // HOURS_PER_DAY + 1) % SEASON_DAYS,
    }
    effects = 0.1 * (baskets - 50) + 3 * (is_app - 0.4)
    valuations = MEAN_VALUATION + spec.heterogeneity * effects + spec.hidden_effect * np.sign(quantiles[:, 2] - 0.5)
    conversions = spec.conversion * _compute_cycle_factors(spec, hours, phase=2.5) * _sample_shocks(spec, hours)
    if spec.has_calendar:
        conversions *= _compute_calendar_factors(hours)
    rows = zip(*(columns[name].tolist() for name in spec.covariate_names), strict=True)
    return [
        Visit(customer_id, dict(zip(spec.covariate_names, row, strict=True)), valuation, conversion)
        for customer_id, row, valuation, conversion in zip(customer_ids, rows, valuations, conversions, strict=True)
    ]


def _compute_calendar_factors(hours):
    days = hours // HOURS_PER_DAY
    is_holiday = (days % 365 >= HOLIDAY_DAYS[0]) & (days % 365 < HOLIDAY_DAYS[1])
    return np.where(hours % HOURS_PER_DAY < 6, 0.4, 1) * np.where(days % 7 >= 5, 0.5, 1) * np.where(is_holiday, 2, 1)


def _sample_shocks(spec: MarketSpec, hours):
    """Return the daily factor at each of `hours`. It is an AR(1) process that depends only on the seed and the day."""
    innovations = np.random.default_rng([spec.seed, *b"shocks"]).normal(0, spec.shock_deviation, 1024)
    log_factors = lfilter([np.sqrt(1 - SHOCK_CORRELATION**2)], [1, -SHOCK_CORRELATION], innovations)
    return np.exp(log_factors[(hours // HOURS_PER_DAY).astype(int) + len(innovations) // 2])


def _compute_cycle_factors(spec: MarketSpec, hours, *, phase: float):
    cycles = sum(np.sin(2 * np.pi * hours / period + phase) for period in (HOURS_PER_DAY, HOURS_PER_WEEK))
    return 1 + spec.cycle_amplitude * cycles / 2
