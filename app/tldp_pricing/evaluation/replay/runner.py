"""Execution of a replay: fit the outcome model, simulate the log with and without sources, and evaluate the prices."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_core.blas import limit_blas_threads
from tldp_core.observations import Source
from tldp_pricing.errors import TldpError
from tldp_pricing.evaluation.replay.inputs import ReplayInputs
from tldp_pricing.evaluation.replay.outcome_model import OutcomeModel, fit_outcome_model
from tldp_pricing.evaluation.replay.results import ChartData, ReplayResult, evaluate_prices
from tldp_pricing.evaluation.replay.simulation import PolicyPricer, simulate_log

ProgressCallback = Callable[[float], None]
"""Receives the fraction of the replay that was completed since the previous call."""


@dataclass(frozen=True)
class ReplayRun:
    """The inputs and outputs of a completed replay."""

    inputs: ReplayInputs
    result: ReplayResult
    chart_data: ChartData


def run_replay(
    inputs: ReplayInputs,
    *,
    is_randomized: bool = False,
    url: str | None = None,
    seed: int = 0,
    on_progress: ProgressCallback = lambda _: None,
) -> ReplayRun:
    """Replay `inputs.log` with the market's policy, or against the sandbox market of the service at `url`.

    `is_randomized` states that the logged prices were randomized among similar customers. Raises TldpError if a
    request fails, or if the market at `url` is not a sandbox with the same outcome type.
    """
    warnings: list[str] = []
    if not url:
        model, prices = _simulate_in_process(inputs, seed, on_progress)
    else:
        warnings, model, prices = _simulate_on_sandbox(url, inputs, seed, on_progress)
        # A sandbox uses its own sources, from which no rows were removed.
        usages = [
            replace(usage, row_count=usage.row_count + usage.duplicate_row_count, exclusion_reason=None)
            for usage in inputs.sources
        ]
        inputs = replace(inputs, sources=usages)
    outputs = evaluate_prices(inputs, model, prices, is_randomized=is_randomized, seed=seed, extra_warnings=warnings)
    return ReplayRun(inputs, *outputs)


def _fit_model(inputs: ReplayInputs, seed: int) -> OutcomeModel:
    market = inputs.market
    level_counts, is_relative = market.to_policy_config().level_counts, bool(market.price.relative_to)
    model = fit_outcome_model(market.outcome, inputs.log, level_counts, seed, is_relative=is_relative)
    return replace(model, tax_rate=market.tax_rate)


def _simulate_in_process(
    inputs: ReplayInputs, seed: int, on_progress: ProgressCallback
) -> tuple[OutcomeModel, list[FloatArray]]:
    """Run one policy with the sources and one without, in threads that start while the outcome model is fitted."""
    variants = [inputs.training_sources, []] if inputs.training_sources else [[]]
    model_future: Future[OutcomeModel] = Future()
    stop_event = threading.Event()

    def simulate_variant(sources: list[Source]) -> FloatArray:
        price_batches = [np.empty(0)]
        for prices in simulate_log(PolicyPricer(inputs, sources, seed), model_future.result(), seed):
            if stop_event.is_set():
                break
            price_batches.append(prices)
            on_progress(len(prices) / len(inputs.log) / len(variants))
        return np.concatenate(price_batches)

    # Refits set this limit themselves. Here it also covers the outcome model's fit, which runs concurrently.
    with limit_blas_threads(), ThreadPoolExecutor(len(variants)) as pool:
        futures = [pool.submit(simulate_variant, sources) for sources in variants]
        try:
            model_future.set_result(_fit_model(inputs, seed))
            return model_future.result(), [future.result() for future in futures]
        finally:
            model_future.cancel()
            stop_event.set()


def _simulate_on_sandbox(
    url: str, inputs: ReplayInputs, seed: int, on_progress: ProgressCallback
) -> tuple[list[str], OutcomeModel, list[FloatArray]]:
    # These imports are deferred because the HTTP client would slow the start of every other replay.
    from tldp_pricing.client import ClientError
    from tldp_pricing.evaluation.replay import sandbox

    try:
        warnings = sandbox.validate_sandbox(url, inputs)
        model, price_batches = _fit_model(inputs, seed), []
        with sandbox.create_admin_client(url, sandbox.SIMULATION_TIMEOUT_SECONDS) as client:
            for prices in simulate_log(sandbox.SandboxPricer(client, inputs), model, seed):
                price_batches.append(prices)
                on_progress(len(prices) / len(inputs.log))
    except ClientError as error:
        raise TldpError(str(error)) from error
    return warnings, model, [np.concatenate(price_batches)]
