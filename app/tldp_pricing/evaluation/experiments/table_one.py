"""The protocol of the paper's Table 1, in which a random forest fitted to the target market is the outcome model."""

from collections.abc import Sequence
from dataclasses import dataclass

import lightgbm
import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import Observations, Source
from tldp_core.policies.base import PaperConstants
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.experiments.figures import BASELINE_POLICIES
from tldp_pricing.evaluation.experiments.jobs import JobRunner
from tldp_pricing.evaluation.experiments.offer_logs import OfferLog
from tldp_pricing.evaluation.experiments.simulation import (
    create_normalized_config,
    gather_rewards,
    run_tabular_simulation,
)

SOURCE_FRACTIONS = (0.25, 0.5, 0.75, 1.0)
_TARGET_SAMPLE_FRACTION = 0.9
_PRICE_COUNT = 101
_DEFAULT_SOURCE_COUNT = 4
_MIN_MARKET_ROWS = 100
_MAX_TARGET_ROWS = 100_000
_PREDICTION_CHUNK_ROWS = 1000
_TREE_COUNT = 500
_FOREST_PARAMETERS = {
    "boosting": "rf",
    "objective": "regression",
    "bagging_freq": 1,
    "bagging_fraction": 0.632,  # The expected fraction of distinct rows in a bootstrap sample.
    "feature_fraction_bynode": 1 / 3,
    "min_data_in_leaf": 5,
    "num_leaves": 4096,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
"""The LightGBM equivalent of the defaults of R's randomForest."""


@dataclass(frozen=True)
class TableOneResult:
    """The regrets of one target market.

    Attributes:
        row_counts: The number of valid rows of the target and of each source.
        skipped_row_count: The number of rows with a missing market, price or outcome.
        baseline_regret: For each method that uses no source, the regret of each seed.
        transfer_regret: For each source, TLDP's regret with the shape (`SOURCE_FRACTIONS`, seeds).
    """

    target_name: str
    row_counts: dict[str, int]
    skipped_row_count: int
    baseline_regret: dict[str, FloatArray]
    transfer_regret: dict[str, FloatArray]


@dataclass(frozen=True)
class _TargetMarket:
    """The simulated target market.

    Attributes:
        mean_rewards: Shape (rows, prices).
        sale_rewards: The reward of a sale at each price. A simulated reward is either this value or 0.
    """

    covariates: FloatArray
    level_counts: tuple[int, ...]
    mean_rewards: FloatArray
    sale_rewards: FloatArray


def reproduce_table_one(
    offer_log: OfferLog, runner: JobRunner, *, target_name: str | None, source_names: Sequence[str], seed_count: int
) -> TableOneResult:
    """Run the protocol for `seed_count` seeds. The default target is the smallest market; the sources, the largest.

    Raises TldpError if a market is unknown, has too few or too many rows, or is both the target and a source.
    """
    market_indices = _select_markets(offer_log, target_name, source_names)
    names = [offer_log.markets.levels[index] for index in market_indices]
    target, *sources = (offer_log.normalize_market(index) for index in market_indices)
    if not (target.price.any() and target.outcome.any()):
        raise TldpError(f"the prices or the outcomes of {names[0]} are constant; choose another --target")
    (mean_rewards,) = runner.run_jobs(_estimate_mean_rewards, [(target, offer_log.level_counts)])
    sale_rewards = np.linspace(0, 1, _PRICE_COUNT) if offer_log.has_binary_outcome else np.ones(_PRICE_COUNT)
    market = _TargetMarket(target.covariates, offer_log.level_counts, mean_rewards, sale_rewards)
    regrets = np.array(runner.run_jobs(_simulate_regrets, [(market, sources, seed) for seed in range(seed_count)])).T
    baseline_regret, transfer_regret = np.split(regrets, [len(BASELINE_POLICIES)])
    return TableOneResult(
        target_name=names[0],
        row_counts=dict(zip(names, map(len, (target, *sources)), strict=True)),
        skipped_row_count=int(np.count_nonzero(offer_log.get_market_indices() < 0)),
        baseline_regret=dict(zip(BASELINE_POLICIES, baseline_regret, strict=True)),
        transfer_regret=dict(zip(names[1:], np.split(transfer_regret, len(sources)), strict=True)),
    )


def _select_markets(offer_log: OfferLog, target_name: str | None, source_names: Sequence[str]) -> list[int]:
    """Return the market index of the target, followed by those of the sources."""
    names = offer_log.markets.levels
    row_counts = np.bincount(offer_log.get_market_indices() + 1, minlength=len(names) + 1)[1:]
    eligible_indices = sorted(
        np.flatnonzero(row_counts >= _MIN_MARKET_ROWS).tolist(),
        key=lambda index: (row_counts[index], offer_log.markets.normalized_levels[index]),
    )
    if len(eligible_indices) < 2:
        raise TldpError(
            f"the log needs two markets with at least {_MIN_MARKET_ROWS} valid rows, but has {len(eligible_indices)}; "
            "check its market, price and outcome columns"
        )
    target_index = offer_log.find_market_index(target_name) if target_name else eligible_indices[0]
    source_indices = list(dict.fromkeys(map(offer_log.find_market_index, source_names)))
    if not source_indices:
        source_indices = [index for index in eligible_indices if index != target_index][-_DEFAULT_SOURCE_COUNT:]
    if target_index in source_indices:
        raise TldpError(f"{names[target_index]} is both the target and a source; change --target or --source")
    for index in (target_index, *source_indices):
        if row_counts[index] < _MIN_MARKET_ROWS:
            raise TldpError(f"{names[index]} has {row_counts[index]} valid rows; the minimum is {_MIN_MARKET_ROWS}")
    if row_counts[target_index] > _MAX_TARGET_ROWS:
        raise TldpError(
            f"the target has {row_counts[target_index]:,} rows and the limit is {_MAX_TARGET_ROWS:,}; "
            "choose another --target"
        )
    return [target_index, *source_indices]


def _estimate_mean_rewards(observations: Observations, level_counts: tuple[int, ...]) -> FloatArray:
    """Fit a random forest to `observations` and return its predictions with the shape (rows, prices)."""
    categorical_indices = [index for index, level_count in enumerate(level_counts) if level_count]
    features = np.column_stack([observations.covariates, observations.price])
    dataset = lightgbm.Dataset(features, observations.outcome, categorical_feature=categorical_indices)
    forest, predictions = lightgbm.train(_FOREST_PARAMETERS, dataset, _TREE_COUNT), []
    # The prices of one row follow similar paths through a tree, so making them adjacent improves cache locality.
    for covariates in np.array_split(observations.covariates, len(observations) // _PREDICTION_CHUNK_ROWS + 1):
        prices = np.tile(np.linspace(0, 1, _PRICE_COUNT), len(covariates))
        chunk_features = np.column_stack([covariates.repeat(_PRICE_COUNT, axis=0), prices])
        predictions.append(np.asarray(forest.predict(chunk_features)).reshape(-1, _PRICE_COUNT))
    return np.concatenate(predictions).clip(0, 1)


def _simulate_regrets(market: _TargetMarket, source_observations: Sequence[Observations], seed: int) -> list[float]:
    """Return the regret on a sample of the target: each baseline's, then TLDP's with each fraction of each source."""
    rng, round_count = np.random.default_rng(seed), int(_TARGET_SAMPLE_FRACTION * len(market.covariates))
    rows = rng.choice(len(market.covariates), round_count, replace=False)
    covariates, mean_rewards = market.covariates[rows], market.mean_rewards[rows]
    reward_table = np.where(rng.random((round_count, 1)) * market.sale_rewards < mean_rewards, market.sale_rewards, 0)
    constants = PaperConstants(round_count, gamma=1, kappa=1, reward_max=1)
    config = create_normalized_config(_PRICE_COUNT, market.level_counts, seed, constants)
    variants: list[tuple[str, list[Source]]] = [(policy_name, []) for policy_name in BASELINE_POLICIES.values()]
    for observations in source_observations:
        for fraction in SOURCE_FRACTIONS:
            latest_rows = slice(-int(fraction * len(observations)), None)
            variants.append(("tldp", [Source("source", observations.select_rows(latest_rows))]))
    optimal_reward, regrets = mean_rewards.max(axis=1).sum(), []
    for policy_name, sources in variants:
        price_indices = run_tabular_simulation(policy_name, config, sources, covariates, reward_table)
        regrets.append(optimal_reward - gather_rewards(mean_rewards, price_indices).sum())
    return regrets
