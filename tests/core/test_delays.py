from dataclasses import dataclass, replace

import numpy as np
import pytest

from tldp_core.observations import Observations
from tldp_pricing.training.delays.correction import RecentQuotes, correct_for_late_reports, correct_for_late_sales

DAY = 86_400.0
WINDOW_DAYS = 20


@dataclass
class Traffic:
    """Times are in days. `report_day` is infinite for an outcome that is never reported."""

    day: np.ndarray
    price: np.ndarray
    demand: np.ndarray
    outcome: np.ndarray
    report_day: np.ndarray

    def observe(self, now):
        """Return the quotes as stored on day `now`. The only covariate is the index of the row."""
        rows = np.flatnonzero(self.day <= now)
        is_reported = self.report_day[rows] <= now
        outcome = self.outcome[rows] * is_reported
        observations = Observations(
            1.0 * rows[:, None], self.price[rows], 0 * outcome, outcome, np.ones(len(rows), bool)
        )
        reported_at = np.where(is_reported, DAY * self.report_day[rows], np.nan)
        is_closed = self.day[rows] < now - WINDOW_DAYS
        return RecentQuotes(observations, DAY * self.day[rows], reported_at, is_closed, self.demand[rows])

    def correct(self, now, outcome_type="purchase", *, has_prior_level=False):
        quotes = self.observe(now)
        observations = correct_for_late_sales(quotes, outcome_type, WINDOW_DAYS * DAY, has_prior_level=has_prior_level)
        return observations, get_rows(observations)


def get_rows(observations):
    return observations.covariates[:, 0].astype(int)


def sample_traffic(mean_delay=4.0, price_exponent=0.0, count=30_000, seed=0):
    rng = np.random.default_rng(seed)
    day, price = np.sort(rng.uniform(0, 30, count)), rng.uniform(6, 14, count)
    demand = 0.5 - 0.025 * price
    outcome = (rng.random(count) < demand).astype(float)
    delay = rng.gamma(2, mean_delay / 2, count) * (price / 10) ** price_exponent
    return Traffic(day, price, demand, outcome, np.where(outcome > 0, day + delay, np.inf))


def compute_level(traffic, observations, rows, mask=slice(None)):
    """Return the ratio of the observed outcomes to those that the true demand and the exposures imply."""
    return observations.outcome[mask].sum() / (traffic.demand[rows] * observations.exposure)[mask].sum()


def test_exposure_matches_delay_distribution():
    traffic = sample_traffic()
    observations, rows = traffic.correct(30)
    scaled_age = (30 - traffic.day[rows]) / 2
    assert observations.exposure == pytest.approx(1 - np.exp(-scaled_age) * (1 + scaled_age), abs=0.04)
    assert traffic.day[rows].min() >= 10
    assert traffic.day[rows].max() > 28.5


@pytest.mark.parametrize(("now", "has_prior_level", "tolerance"), [(3, True, 0.15), (3, False, 0.8), (10, False, 0.1)])
def test_level_allows_for_unobserved_tail(now, has_prior_level, tolerance):
    traffic = sample_traffic()
    observations, rows = traffic.correct(now, has_prior_level=has_prior_level)
    assert np.log(compute_level(traffic, observations, rows)) == pytest.approx(0, abs=tolerance)


def test_price_dependent_delay_does_not_steepen_demand():
    traffic = sample_traffic(price_exponent=1.2, count=90_000)
    observations, rows = traffic.correct(8)
    low_level, high_level = (compute_level(traffic, observations, rows, (observations.price > 10) == x) for x in (0, 1))
    assert high_level / low_level == pytest.approx(1, abs=0.1)


def test_reported_no_sales_do_not_change_result():
    traffic = sample_traffic()
    expected, _ = traffic.correct(25)
    is_reported = (traffic.outcome == 0) & (traffic.price > 10)
    actual, _ = replace(traffic, report_day=np.where(is_reported, traffic.day, traffic.report_day)).correct(25)
    assert np.array_equal(actual.exposure, expected.exposure)


@pytest.mark.parametrize("mean_delay", [0.001, 4])
def test_broken_feed_stops_aging(mean_delay):
    traffic = sample_traffic(mean_delay, count=90_000)
    traffic.report_day[traffic.report_day > 22] = np.inf
    observations, rows = traffic.correct(28)
    assert traffic.day[rows].max() < 22
    assert compute_level(traffic, observations, rows, traffic.day[rows] > 19) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("end_day", [24, 30])
def test_quotes_with_lost_feedback_are_withheld(end_day):
    traffic = sample_traffic()
    is_lost = (traffic.day > 21) & (traffic.day < end_day)
    traffic.report_day[is_lost] = np.inf
    _, rows = traffic.correct(30)
    assert is_lost[rows].sum() < 50
    assert np.isin(np.flatnonzero((traffic.day > 10) & (traffic.day < 20.9)), rows).all()


def test_backfilled_outage_does_not_look_like_delay():
    traffic = sample_traffic(mean_delay=0.001)
    traffic.report_day[(traffic.report_day > 21) & (traffic.report_day < 29)] = 29
    observations, rows = traffic.correct(30)
    assert compute_level(traffic, observations, rows, traffic.day[rows] > 29) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("crawler_count", [3_000, 100_000])
def test_crawler_burst_is_withheld(crawler_count):
    traffic, rng = sample_traffic(), np.random.default_rng(1)
    crawler = Traffic(rng.uniform(8, 9, crawler_count), *np.tile([[10], [0.25], [0], [np.inf]], crawler_count))
    order = np.argsort(np.r_[traffic.day, crawler.day])
    traffic = Traffic(*(np.r_[vars(traffic)[name], column][order] for name, column in vars(crawler).items()))
    observations, rows = traffic.correct(19)
    assert compute_level(traffic, observations, rows) == pytest.approx(1, abs=0.06)
    assert len(rows) > 15_000


def test_fewer_sales_at_higher_prices_are_not_withheld():
    traffic = sample_traffic()
    is_expensive = traffic.day > 20
    traffic.price[is_expensive] *= 2
    traffic.demand[is_expensive] /= 5
    traffic.report_day[is_expensive & (np.arange(len(is_expensive)) % 5 > 0)] = np.inf
    _, rows = traffic.correct(30)
    assert is_expensive[rows].sum() > 6_000


@pytest.mark.parametrize("mean_delay", [0.001, 4])
@pytest.mark.parametrize("now", [12.1, 12.95])
def test_nightly_batches_keep_level_of_latest_quotes(mean_delay, now):
    traffic = sample_traffic(mean_delay, count=90_000)
    rng = np.random.default_rng(1)
    traffic.report_day = np.ceil(traffic.report_day) + rng.uniform(0, 0.02, len(traffic.day))
    observations, rows = traffic.correct(now)
    latest_level = compute_level(traffic, observations, rows, traffic.day[rows] > traffic.day[rows].max() - 1)
    assert latest_level / compute_level(traffic, observations, rows) == pytest.approx(1, abs=0.15)
    assert 10 < traffic.day[rows].max() < 12.03


@pytest.mark.parametrize("outcome_type", ["units", "revenue"])
def test_quantities_are_unbiased(outcome_type):
    traffic = sample_traffic()
    traffic.outcome *= np.random.default_rng(1).integers(1, 6, len(traffic.day))
    observations, rows = traffic.correct(30, outcome_type)
    exposure = 1 if outcome_type == "revenue" else observations.exposure
    expected = observations.weight @ (3 * traffic.demand[rows] * exposure)
    assert observations.weight @ observations.outcome / expected == pytest.approx(1, abs=0.05)
    assert 0 < observations.weight.min() < observations.weight.max() <= 1


@pytest.mark.parametrize("no_sale_delay", [0.5, 8])
def test_void_market_keeps_proportion_of_sales(no_sale_delay):
    traffic, rng = sample_traffic(mean_delay=2), np.random.default_rng(1)
    is_no_sale = traffic.outcome == 0
    traffic.report_day[is_no_sale] = (traffic.day + rng.uniform(0, no_sale_delay, len(is_no_sale)))[is_no_sale]
    observations = correct_for_late_reports(traffic.observe(30), WINDOW_DAYS * DAY)
    is_young = traffic.day[get_rows(observations)] > 26
    sale_rate = np.average(observations.outcome[is_young], weights=observations.weight[is_young])
    assert sale_rate == pytest.approx(0.25, abs=0.03)
    assert observations.outcome[is_young].mean() != pytest.approx(0.25, abs=0.05)


def test_void_market_without_reported_no_sales_is_not_used():
    assert correct_for_late_reports(sample_traffic().observe(10), WINDOW_DAYS * DAY) is None


@pytest.mark.parametrize("seed", range(40))
def test_degenerate_times_and_prices_give_valid_columns(seed):
    rng = np.random.default_rng(seed)
    count, step = rng.integers(5, 200), rng.choice([1e-9, 1, 50])
    day = np.sort(rng.uniform(0, 30, count) // step * step)
    delay = rng.choice([0, 1, 25, -1e-5, np.inf], count, p=rng.dirichlet(np.ones(5)))
    price, outcome = rng.choice([-1.0, 0, 5, 1e12], count), 1.0 * (rng.random(count) < rng.random())
    quotes = Traffic(day, price, np.full(count, rng.choice([0, 0.5])), outcome, day + delay).observe(30)
    for observations in (
        correct_for_late_sales(quotes, rng.choice(["purchase", "units"]), WINDOW_DAYS * DAY, has_prior_level=True),
        correct_for_late_reports(quotes, WINDOW_DAYS * DAY),
    ):
        for column in () if observations is None else (observations.exposure, observations.weight):
            assert column is None or ((column > 0) & (column <= 1)).all()
