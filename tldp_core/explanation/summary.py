"""A small additive approximation of a policy's optimal price, from which a price can be explained without the model.

Each input's effect is its partial dependence (Friedman 2001), centred on the market's customers. Where the price is
additive in its inputs, these effects are the interventional Shapley values. In a catalogue they are multiples of the
list price.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray, IntArray
from tldp_core.observations import Observations, Source
from tldp_core.offers import Offers
from tldp_core.policies.base import DemandPolicy, Policy, PolicyConfig
from tldp_core.policies.reference import create_reference_batch, select_reference_rows
from tldp_core.pricing.decision import PriceDecision, PricingBatch
from tldp_core.pricing.knots import compute_knot_weights, select_knots
from tldp_core.random import sample_row_indices

OFFER_INPUT_NAMES = ("cost", "list_price", "time")
"""The columns that follow the covariates in the result of `PriceSummary.compute_contributions`."""
_COST, _LIST_PRICE, _WEEK, _WEEKDAY, _HOUR = range(-5, 0)
"""The inputs that follow the covariates, counted from the end."""
_SECONDS_PER_HOUR, _SECONDS_PER_DAY, _SECONDS_PER_WEEK = 3_600, 86_400, 604_800
_MAX_LEVELS = 40
"""A rarer level has no effect of its own."""
_MAX_EVALUATIONS = 560
_BACKGROUND_ROW_RANGE = (4, 16)
"""The number of customers over which an effect is averaged. Within this range, `_MAX_EVALUATIONS` determines it."""
_BACKGROUND_CANDIDATES = 500
_MEAN_ROWS = 64
_SYNTHETIC_ROWS = 32
_SIGNIFICANT_DIGITS = 6


class InputEffect(NamedTuple):
    """The effect of one input on the price. Summaries are stored, so the meaning of a field must never change.

    Attributes:
        input_index: The index of a covariate, or a negative constant for an input that follows the covariates.
        is_categorical: If True, a value that is not a knot has no effect. Otherwise the effects are interpolated.
        knots: The input's values, ascending.
        effects: The effect at each knot.
        missing_effect: The effect of a missing value.
    """

    input_index: int
    is_categorical: bool
    knots: list[float]
    effects: list[float]
    missing_effect: float

    def evaluate(self, column: FloatArray) -> FloatArray:
        """Return the effect of each value in `column`."""
        effects = np.interp(column, self.knots, self.effects)
        if self.is_categorical:
            effects *= np.isin(column, self.knots)
        return np.where(np.isnan(column), self.missing_effect, effects)


class PriceSummary(NamedTuple):
    """The approximation of one model's optimal price.

    Attributes:
        mean_price: The mean over the market's customers.
        mean_multiple: In a catalogue, the mean multiple of the list price; otherwise None.
        effects: The inputs that affect the price.
        is_cold_start: The model had no information, so its prices were random.
    """

    mean_price: float
    mean_multiple: float | None
    effects: list[InputEffect]
    is_cold_start: bool = False

    def compute_contributions(self, offers: Offers, unit_cost: FloatArray) -> FloatArray:
        """Return the contribution of each covariate and of each of `OFFER_INPUT_NAMES`, with one row per offer.

        `mean_price` plus the sum of a row approximates the optimal price. `unit_cost` includes tax.
        """
        inputs = _to_inputs(offers, unit_cost, is_relative=self.mean_multiple is not None)
        contributions = _evaluate_effects(self.effects, inputs)
        if self.mean_multiple is not None:
            contributions *= inputs[:, _LIST_PRICE, None]
            contributions[:, _LIST_PRICE] += self.mean_multiple * inputs[:, _LIST_PRICE] - self.mean_price
        return np.column_stack([contributions[:, :_WEEK], contributions[:, _WEEK:].sum(axis=1)])


def summarize_policy(
    policy: Policy, config: PolicyConfig, observations: Observations, sources: Sequence[Source] = ()
) -> PriceSummary:
    """Return the summary of `policy` over the customers of its latest `observations` or, if they are few, `sources`."""
    select_prices = policy.select_optimal_prices if isinstance(policy, DemandPolicy) else policy.select_prices
    summary = summarize_prices(select_prices, config, select_reference_rows(config, observations, sources))
    return summary._replace(is_cold_start=getattr(policy, "is_cold_start", False))


def summarize_prices(
    select_prices: Callable[[PricingBatch], PriceDecision], config: PolicyConfig, customers: Observations
) -> PriceSummary:
    """Return the summary of the `optimal_index` of `select_prices` over `customers`, or uniform ones if none."""
    is_relative = config.relative_bounds is not None
    offers, unit_cost = (customers.offers, customers.cost) if len(customers) else _create_uniform_offers(config)
    inputs = _to_inputs(offers, unit_cost, is_relative=is_relative)

    def compute_prices(rows: IntArray, row_inputs: FloatArray) -> FloatArray:
        """Return the optimal prices, or their multiples, of the items of `rows` with `row_inputs`."""
        batch = create_reference_batch(config, *_from_inputs(offers.select_rows(rows), row_inputs, config))
        prices = config.price_grid.get_prices(select_prices(batch).optimal_index)
        return prices / row_inputs[:, _LIST_PRICE] if is_relative else prices

    templates = _create_templates(config, inputs)
    covariate_knot_count = sum(len(each.knots) + 1 for each in templates if each.input_index >= 0)
    background_count = int(np.clip(_MAX_EVALUATIONS // max(covariate_knot_count, 1), *_BACKGROUND_ROW_RANGE))
    mean_rows = sample_row_indices(len(inputs), _MEAN_ROWS)
    row_blocks, input_blocks = [mean_rows], [inputs[mean_rows]]
    backgrounds = [_select_background(inputs, count) for count in (_BACKGROUND_ROW_RANGE[0], background_count)]
    for template in templates:
        # Only a covariate can be missing. The other inputs seldom have an effect, so they get fewer rows.
        is_covariate = template.input_index >= 0
        values, background = template.knots + [np.nan] * is_covariate, backgrounds[is_covariate]
        row_blocks.append(np.tile(background, len(values)))
        input_blocks.append(inputs[row_blocks[-1]])
        input_blocks[-1][:, template.input_index] = np.repeat(values, len(background))
    all_prices = compute_prices(np.concatenate(row_blocks), np.vstack(input_blocks))
    prices, *price_blocks = np.split(all_prices, np.cumsum([len(rows) for rows in row_blocks])[:-1])
    effects = []
    for template, block in zip(templates, price_blocks, strict=True):
        dependence = block.reshape(-1, len(backgrounds[template.input_index >= 0])).mean(axis=1)
        if np.ptp(dependence):
            effects.append(_center_effect(template, dependence, inputs[:, template.input_index]))
    # The effects have a mean of 0 over all customers, so subtracting them removes most of the sampling error.
    customer_effects = _evaluate_effects(effects, inputs).sum(axis=1)
    mean = _round_value((prices - customer_effects[mean_rows]).mean())
    if not is_relative:
        return PriceSummary(mean, None, effects)
    return PriceSummary(_round_value(((mean + customer_effects) * inputs[:, _LIST_PRICE]).mean()), mean, effects)


def _select_background(inputs: FloatArray, row_count: int) -> IntArray:
    """Return the random set of rows that best matches the share of `inputs` at or below each tercile of each input."""
    if len(inputs) <= row_count:
        return np.arange(len(inputs))
    values = np.nan_to_num(inputs, nan=-1.0)
    is_below = np.hstack([values <= tercile for tercile in np.quantile(values, (1 / 3, 2 / 3), axis=0)])
    candidates = np.random.default_rng(0).integers(len(inputs), size=(_BACKGROUND_CANDIDATES, row_count))
    errors = ((is_below[candidates].mean(axis=1) - is_below.mean(axis=0)) ** 2).sum(axis=1)
    rows: IntArray = candidates[errors.argmin()]
    return rows


def _to_inputs(offers: Offers, unit_cost: FloatArray, *, is_relative: bool) -> FloatArray:
    missing = np.full(len(unit_cost), np.nan)
    list_price = offers.list_price if is_relative and offers.list_price is not None else missing
    week, seconds = np.divmod(missing if offers.local_time is None else offers.local_time, _SECONDS_PER_WEEK)
    weekday, seconds = np.divmod(seconds, _SECONDS_PER_DAY)
    cost = unit_cost / list_price if is_relative else unit_cost
    return np.column_stack([offers.covariates, cost, list_price, week, weekday, seconds / _SECONDS_PER_HOUR])


def _from_inputs(offers: Offers, inputs: FloatArray, config: PolicyConfig) -> tuple[Offers, FloatArray]:
    """Invert `_to_inputs`, for the items of `offers`."""
    local_time = inputs[:, _WEEK:] @ [_SECONDS_PER_WEEK, _SECONDS_PER_DAY, _SECONDS_PER_HOUR]
    offers = offers._replace(covariates=inputs[:, :_COST].copy(), local_time=local_time)
    if not config.relative_bounds:
        return offers, inputs[:, _COST].copy()
    return offers._replace(list_price=inputs[:, _LIST_PRICE].copy()), inputs[:, _COST] * inputs[:, _LIST_PRICE]


def _create_uniform_offers(config: PolicyConfig) -> tuple[Offers, FloatArray]:
    level_counts = np.array(config.level_counts)
    values = np.random.default_rng(0).random((_SYNTHETIC_ROWS, len(level_counts)))
    covariates = np.where(level_counts > 0, np.floor(values * level_counts), values)
    # A catalogue has no known item yet. This list price is high enough for the price step not to distort the multiple.
    list_price = np.full(_SYNTHETIC_ROWS, max(1_000 * config.price_grid.step, 2 * config.default_cost))
    offers = Offers(covariates, list_price=list_price if config.relative_bounds else None)
    return offers, np.full(_SYNTHETIC_ROWS, config.default_cost)


def _create_templates(config: PolicyConfig, inputs: FloatArray) -> list[InputEffect]:
    """Return the knots of each input that can affect the price, with no effects yet."""
    templates = []

    def add_input(index: int, knots: FloatArray, *, is_categorical: bool = False) -> None:
        templates.append(InputEffect(index, is_categorical, sorted(set(map(_round_value, knots))), [], 0.0))

    for index, level_count in enumerate(config.level_counts):
        column = inputs[:, index]
        if level_count:
            row_counts = np.bincount(column[~np.isnan(column)].astype(np.int64), minlength=level_count)
            add_input(
                index, np.argsort(-row_counts, kind="stable")[:_MAX_LEVELS].astype(np.float64), is_categorical=True
            )
        else:
            add_input(index, select_knots(column, 0, 1))
    if config.outcome_type != "revenue":
        # A request can override the cost, even if no earlier one has.
        max_cost = config.relative_bounds[1] if config.relative_bounds else config.price_grid.max_price
        add_input(_COST, np.append(select_knots(inputs[:, _COST], 0, max_cost), max_cost / 2))
    for index in (_LIST_PRICE, _WEEK, _WEEKDAY, _HOUR):
        if len(values := np.unique(inputs[~np.isnan(inputs[:, index]), index])) > 1:
            add_input(index, values if index == _WEEKDAY else select_knots(inputs[:, index], values[0], values[-1]))
    return templates


def _center_effect(template: InputEffect, dependence: FloatArray, column: FloatArray) -> InputEffect:
    """`dependence` has the mean price at each knot, and then for a covariate that of a missing value."""
    knots = np.array(template.knots)
    weights = (column[:, None] == knots).sum(axis=0) if template.is_categorical else compute_knot_weights(knots, column)
    weights = np.append(weights, np.isnan(column).sum())[: len(dependence)]
    effects = list(map(_round_value, dependence - np.average(dependence, weights=weights)))
    return template._replace(effects=effects[: len(knots)], missing_effect=sum(effects[len(knots) :], 0.0))


def _evaluate_effects(effects: list[InputEffect], inputs: FloatArray) -> FloatArray:
    values = np.zeros(inputs.shape)
    for effect in effects:
        values[:, effect.input_index] = effect.evaluate(inputs[:, effect.input_index])
    return values


def _round_value(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
