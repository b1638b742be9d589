"""Count the alarms and `invalid` verdicts of healthy markets, served by the real service on the test clock.

    python -m benchmarks.false_alarms [NAME ...] [--traffic 40 100] [--jobs 2]

Each market has one of the profiles below and a random integration: sales-only or complete feedback, a holdout or none,
coupons, returning customers and additional covariates. All have daily and weekly cycles in traffic, in the customer
mix and in conversion. The `calendar` markets add deep patterns that their history shows, and they and the `shocks`
markets have random daily shocks.

An episode is a period in which an alarm of one kind is active, or the verdict is `invalid`. Nobody acknowledges an
alarm. The exit status is 1 if there is more than one episode per 100 market-months.
"""

import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from benchmarks.incidents.demand import MarketSpec
from benchmarks.incidents.simulation import Simulation, StepResult, compute_loss
from benchmarks.incidents.workers import create_parser, create_pool, create_temporary_directory, is_selected, run_tasks

DAYS_PER_MONTH = 30
MAX_EPISODES_PER_MONTH = 0.01


class TrafficLevel(NamedTuple):
    steps_per_day: int
    market_count: int
    month_count: int
    volatile_market_count: int
    """The number of additional markets with one of `VOLATILE_PROFILES`."""


TRAFFIC_LEVELS = {
    2000: TrafficLevel(8, 4, 1, 2),
    400: TrafficLevel(4, 16, 1, 6),
    100: TrafficLevel(3, 28, 3, 4),
    40: TrafficLevel(2, 32, 3, 0),
}
"""The markets at each traffic level, in quotes per day."""

PROFILES = {
    "rare_sales": lambda rng: {"conversion": rng.uniform(0.017, 0.05), "history_row_count": 10_000},
    "standard": lambda _: {},
    "slow_buyers": lambda rng: {"window_hours": (hours := 24 * rng.choice([2, 4, 7])), "max_delay_hours": 0.9 * hours},
    "returning": lambda rng: {"returning_fraction": rng.uniform(0.5, 0.9), "window_hours": 24, "max_delay_hours": 12},
    "cold_start": lambda _: {"history_row_count": 0},
    "units": lambda rng: {"outcome": "units", "conversion": rng.choice([0.5, 3, 20])},
    "revenue": lambda rng: {"outcome": "revenue", "conversion": rng.choice([0.5, 3])},
    "rare_slow_cold": lambda _: {"conversion": 0.04, "window_hours": 72, "max_delay_hours": 60, "history_row_count": 0},
}
"""Functions that sample the `MarketSpec` fields of each profile. About 60% of `conversion` buy at the optimal price."""
VOLATILE_PROFILES = {
    "calendar": lambda rng: {
        "has_calendar": True,
        "shock_deviation": rng.uniform(0.1, 0.25),
        "conversion": rng.uniform(0.2, 0.3),
        "history_row_count": 30_000,
    },
    "shocks": lambda rng: {"shock_deviation": rng.uniform(0.2, 0.3), "conversion": rng.uniform(0.3, 0.45)},
}
"""The profiles whose demand varies strongly between days."""

_ADDITIONAL_COVARIATES = ("income", "previous_orders", "hour", "weekday", "days_to_event")
_ROW_FORMAT = "{:20} {:>7} {:>6}  {:8} {:>7} {:>6} {:>6} {:>5}  {}"


class HealthyMarket(NamedTuple):
    name: str
    spec: MarketSpec
    month_count: int


class MarketResult(NamedTuple):
    """`episodes` contains the kind and the first day of each episode."""

    market: HealthyMarket
    episodes: list[tuple[str, float]]
    loss: float
    true_lift: float
    cpu_seconds: float


def sample_markets(seed: int) -> list[HealthyMarket]:
    """Return the markets of all traffic levels. The profiles alternate, so each level has a balanced selection."""
    levels = TRAFFIC_LEVELS.items()
    regular_traffic = [traffic for traffic, level in levels for _ in range(level.market_count)]
    volatile_traffic = [traffic for traffic, level in levels for _ in range(level.volatile_market_count)]
    entries = [*zip(regular_traffic, cycle(PROFILES)), *zip(volatile_traffic, cycle(VOLATILE_PROFILES))]
    return [_sample_market(seed, index, *entry) for index, entry in enumerate(entries)]


def _sample_market(seed: int, index: int, quotes_per_day: int, profile_name: str) -> HealthyMarket:
    rng, level = np.random.default_rng([seed, index]), TRAFFIC_LEVELS[quotes_per_day]
    holdout, has_complete_feedback = float(rng.choice([0, 0, 0.1, 0.2, 0.5])), rng.random() < 0.5
    spec = MarketSpec(
        quotes_per_day=quotes_per_day,
        steps_per_day=level.steps_per_day,
        conversion=rng.uniform(0.15, 0.8),
        heterogeneity=rng.uniform(0.3, 1),
        hidden_effect=rng.uniform(0, 2),
        covariate_names=("basket", "channel", *(name for name in _ADDITIONAL_COVARIATES if rng.random() < 0.4)),
        history_row_count=int(rng.choice([500, 3000])),
        holdout=holdout,
        baseline_ratio=float(rng.choice([0.8, 0.9, 1.15, 1.3])) if holdout or rng.random() < 0.5 else None,
        has_complete_feedback=has_complete_feedback,
        silence="void" if has_complete_feedback and rng.random() < 0.3 else "no_sale",
        cycle_amplitude=rng.uniform(0.15, 0.25),
        returning_fraction=rng.choice([0, 0.2]),
        coupon_fraction=rng.choice([0, 0.03, 0.08]),
        seed=int(rng.integers(2**31)),
    )
    spec = replace(spec, **(PROFILES | VOLATILE_PROFILES)[profile_name](rng))
    return HealthyMarket(f"{profile_name}-{index:02}", spec, level.month_count)


def find_episodes(steps: list[StepResult], steps_per_day: int) -> list[tuple[str, float]]:
    """Return the kind and the first day of each episode in `steps`."""
    episodes, previous_kinds = [], frozenset()
    for index, step in enumerate(steps):
        kinds = step.alarm_kinds | ({"invalid"} if step.verdict == "invalid" else set())
        episodes += [(kind, (index + 1) / steps_per_day) for kind in sorted(kinds - previous_kinds)]
        previous_kinds = kinds
    return episodes


def run_market(market: HealthyMarket) -> MarketResult:
    started_at, simulation = time.process_time(), Simulation(market.spec)
    step_count = market.month_count * DAYS_PER_MONTH * market.spec.steps_per_day
    with create_temporary_directory() as directory, closing(simulation.start_service(directory)) as service:
        steps = [simulation.run_step(service) for _ in range(step_count)]
    episodes = find_episodes(steps, market.spec.steps_per_day)
    return MarketResult(market, episodes, compute_loss(steps), steps[-1].true_lift, time.process_time() - started_at)


def print_row(result: MarketResult) -> None:
    spec = result.market.spec
    row = _ROW_FORMAT.format(
        result.market.name,
        spec.quotes_per_day,
        result.market.month_count,
        "complete" if spec.has_complete_feedback else "sales",
        spec.holdout,
        f"{result.loss:.1%}",
        f"{result.true_lift:+.1%}" if spec.holdout else "-",
        f"{result.cpu_seconds:.1f}",
        ", ".join(f"{kind} on day {day:.1f}" for kind, day in result.episodes) or "-",
    )
    print(row, flush=True)


def main() -> int:
    parser = create_parser(__doc__)
    arguments = parser.parse_args()
    markets = [
        market
        for market in sample_markets(arguments.seed)
        if is_selected(arguments, market.name, market.spec.quotes_per_day)
    ]
    if not markets:
        names = ", ".join(PROFILES | VOLATILE_PROFILES)
        parser.error(f"no run matches; the names are {names} and the traffic levels {[*TRAFFIC_LEVELS]}")
    columns = "market traffic months feedback holdout loss lift cpu episodes"
    print(_ROW_FORMAT.format(*columns.split()), flush=True)
    episode_counts, cpu_seconds = Counter(), 0.0
    with create_pool(arguments.jobs) as pool:
        for result in run_tasks(pool, [partial(run_market, market) for market in markets]):
            episode_counts.update(kind for kind, _ in result.episodes)
            cpu_seconds += result.cpu_seconds
            print_row(result)
    month_count, episode_count = sum(market.month_count for market in markets), episode_counts.total()
    for kind, count in episode_counts.most_common():
        print(f"{kind}: {count}")
    print(
        f"{episode_count} episodes in {month_count} market-months, or {100 * episode_count / month_count:.2f} per 100; "
        f"{cpu_seconds:.0f} s of CPU time"
    )
    return int(episode_count > MAX_EPISODES_PER_MONTH * month_count)


if __name__ == "__main__":
    sys.exit(main())
