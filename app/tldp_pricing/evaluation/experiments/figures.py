"""The simulations behind Figures 1 to 4 of the paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.observations import Source
from tldp_core.policies.base import PaperConstants
from tldp_pricing.evaluation.experiments.jobs import JobRunner
from tldp_pricing.evaluation.experiments.scenarios import SCENARIOS, sample_source_observations
from tldp_pricing.evaluation.experiments.simulation import (
    UNWEIGHTED_EXUCB,
    create_normalized_config,
    gather_rewards,
    run_tabular_simulation,
)

SCENARIO_BY_FIGURE = dict(enumerate(SCENARIOS, start=1))
MAX_GUIDED_SEEDS = 3
TLDP, TARGET_ONLY_TLDP, GUIDED = "TLDP", "Target-only TLDP", "guided"
ABE, EXUCB, WEIGHTED_EXUCB = "ABE", "ExUCB", "ExUCB, weighted"
BASELINE_POLICIES = {TARGET_ONLY_TLDP: "tldp", ABE: "abe", EXUCB: UNWEIGHTED_EXUCB, WEIGHTED_EXUCB: "exucb"}
"""The policy name of each method that uses no source."""
_PRICE_COUNT = 201
_COVARIATE_STREAM, _NOISE_STREAM, _SOURCE_STREAM = range(3)
_PANEL_LABELS = {
    "n_q": ("A", "target rounds"),
    "n_p": ("B", "source rows"),
    "gamma": ("C", "transfer exponent γ"),
    "kappa": ("C", "exploration coefficient κ"),
    "c_i": ("D", "index constant C_I"),
    "c_r": ("D", "radius constant C_r"),
}


class RunSettings(NamedTuple):
    """One simulation, in the paper's symbols: `n_q` is the horizon and `n_p` is the source row count."""

    policy_name: str
    n_q: int
    n_p: int = 0
    gamma: float = 1.0
    kappa: float = 1.0
    c_i: float = 1.0
    c_r: float = 0.25


@dataclass(frozen=True)
class FigurePanel:
    """One chart of a figure. `regret` has, for each method, an array of shape (`x_values`, seeds)."""

    letter: str
    x_label: str
    x_values: FloatArray
    regret: dict[str, FloatArray]


Figure = dict[str, FigurePanel]
"""Panels, keyed by the field of `RunSettings` that they vary. The keys appear in the `--json` output."""


def _plan_runs(base_horizon: int, *, include_guided: bool) -> dict[str, dict[str, list[RunSettings]]]:
    """Return the runs by panel and method. The paper states no values for panel D, so they are chosen here."""
    default_run, horizons = RunSettings("tldp", base_horizon, 2 * base_horizon), [k * base_horizon for k in range(1, 6)]
    parameter_values: dict[str, list[Any]] = {
        "n_p": [horizon - base_horizon for horizon in horizons],
        "gamma": [0.5, 1.0, 1.5, 2.0, 2.5],
        "kappa": [0.2, 0.4, 0.6, 0.8, 1.0],
        "c_i": [0.5, 1.0, 1.5, 2.0, 2.5],
        "c_r": [0.125, 0.25, 0.5, 0.75, 1.0],
    }
    plan = {"n_q": {TLDP: [RunSettings("tldp", horizon, 2 * horizon) for horizon in horizons]}}
    for method, policy_name in BASELINE_POLICIES.items():
        plan["n_q"][method] = [RunSettings(policy_name, horizon) for horizon in horizons]
    for parameter, values in parameter_values.items():
        plan[parameter] = {TLDP: [default_run._replace(**{parameter: value}) for value in values]}
    if include_guided:
        plan["n_p"][GUIDED] = [run._replace(policy_name="guided") for run in plan["n_p"][TLDP]]
    return plan


def reproduce_figures(
    figure_numbers: Sequence[int], runner: JobRunner, *, base_horizon: int, seed_count: int, include_guided: bool
) -> dict[int, Figure]:
    """Return each of `figure_numbers`. The horizon is `base_horizon`, and 1 to 5 times that in panel A.

    `include_guided` adds the `guided` policy to panel B, with at most `MAX_GUIDED_SEEDS` of the `seed_count` seeds.
    """
    plan = _plan_runs(base_horizon, include_guided=include_guided)
    all_runs = sorted({run for runs_by_method in plan.values() for runs in runs_by_method.values() for run in runs})
    # `guided` runs in separate jobs, so that adding it does not invalidate the cached results of the other policies.
    run_groups = [([run for run in all_runs if run.policy_name != "guided"], seed_count)]
    if include_guided:
        run_groups.append(([run for run in all_runs if run.policy_name == "guided"], min(seed_count, MAX_GUIDED_SEEDS)))
    job_arguments = [
        (SCENARIO_BY_FIGURE[figure_number], seed, runs)
        for runs, group_seed_count in run_groups
        for figure_number in figure_numbers
        for seed in range(group_seed_count)
    ]
    job_results = runner.run_jobs(simulate_regrets, job_arguments)
    regrets_by_scenario: dict[str, dict[RunSettings, list[float]]] = {}
    for (scenario_name, _, runs), regrets in zip(job_arguments, job_results, strict=True):
        for run, regret in zip(runs, regrets, strict=True):
            regrets_by_scenario.setdefault(scenario_name, {}).setdefault(run, []).append(regret)
    return {number: _build_figure(plan, regrets_by_scenario[SCENARIO_BY_FIGURE[number]]) for number in figure_numbers}


def _build_figure(plan: dict[str, dict[str, list[RunSettings]]], regrets: dict[RunSettings, list[float]]) -> Figure:
    return {
        parameter: FigurePanel(
            *_PANEL_LABELS[parameter],
            x_values=np.array([getattr(run, parameter) for run in runs_by_method[TLDP]]),
            regret={method: np.array([regrets[run] for run in runs]) for method, runs in runs_by_method.items()},
        )
        for parameter, runs_by_method in plan.items()
    }


def simulate_regrets(scenario_name: str, seed: int, runs: Sequence[RunSettings]) -> list[float]:
    """Return the cumulative regret (equation 4) of each of `runs`, which share their covariates and noise."""
    scenario, max_horizon = SCENARIOS[scenario_name], max(run.n_q for run in runs)
    covariates = np.random.default_rng([seed, _COVARIATE_STREAM]).random((max_horizon, scenario.covariate_count))
    mean_rewards = scenario.compute_mean_reward(covariates[:, None], np.linspace(0, 1, _PRICE_COUNT))
    noise = scenario.sample_noise(np.random.default_rng([seed, _NOISE_STREAM]), max_horizon)
    optimal_rewards, reward_table = mean_rewards.max(axis=1), mean_rewards + noise[:, None]
    regrets = []
    for run in runs:
        constants = PaperConstants(run.n_q, gamma=run.gamma, kappa=run.kappa, c_i=run.c_i, c_r=run.c_r, reward_max=1)
        config = create_normalized_config(_PRICE_COUNT, (0,) * scenario.covariate_count, seed, constants)
        source_rng = np.random.default_rng([seed, _SOURCE_STREAM])
        observations = sample_source_observations(scenario, source_rng, run.n_p, gamma=run.gamma, kappa=run.kappa)
        sources = [Source("source", observations)] if run.n_p else []
        price_indices = run_tabular_simulation(run.policy_name, config, sources, covariates[: run.n_q], reward_table)
        regrets.append(float((optimal_rewards[: run.n_q] - gather_rewards(mean_rewards, price_indices)).sum()))
    return regrets
