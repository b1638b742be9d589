"""Contexts that each disable one part of the default policy."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks.markets import Market
from tldp_core.demand import boosting, context, ensemble, item_solver, training
from tldp_core.demand.model import create_initial_model
from tldp_core.demand.response_curves import RESPONSE_CURVES
from tldp_core.policies.guided import GuidedPolicy
from tldp_core.pricing import exploration
from tldp_core.pricing.price_support import FULL_SUPPORT


def patch_settings(module, **changes):
    """Return a context in which the `SETTINGS` of `module` have `changes`."""
    return patch.object(module, "SETTINGS", replace(module.SETTINGS, **changes))


MARKET_ABLATIONS = {
    "history": partial(patch.object, Market, "sample_histories", lambda *_: []),
    "cells": partial(patch_settings, training, max_cell_trees_per_fit=0),
    "boosting": partial(patch_settings, boosting, max_trees_per_fit=0),
    "selection": partial(patch, "tldp_core.demand.term_selection.add_best_terms", lambda _: False),
    "second-curve": partial(
        patch,
        "tldp_core.demand.ensemble.RESPONSE_CURVES",
        {outcome_type: curves[:1] for outcome_type, curves in RESPONSE_CURVES.items()},
    ),
    "marginal": partial(
        patch, "tldp_core.demand.solver.Solver._compute_marginal_gradient", lambda solver: np.zeros(len(solver.terms))
    ),
    "changes": partial(patch, "tldp_core.demand.ensemble.find_change_point", lambda _: None),
    "sampling": partial(patch_settings, exploration, sample_scale=0.0),
    "probes": partial(patch_settings, exploration, probe_budget=0.0),
    "price-tests": partial(patch_settings, exploration, price_test_information=0.0),
    "support": partial(patch, "tldp_core.policies.guided.estimate_price_support", lambda _: FULL_SUPPORT),
}
"""The parts that act in a market with one product and immediate sales."""


def ignore_open_quotes():
    refit = GuidedPolicy.refit
    return patch.object(GuidedPolicy, "refit", lambda policy, sources, closed, _=None: refit(policy, sources, closed))


@contextmanager
def remove_anchor():
    def create_model(*arguments, **options):
        return create_initial_model(*arguments, **options | {"is_anchored": False})

    with (
        patch.object(training, "create_initial_model", create_model),
        patch.object(ensemble, "create_initial_model", create_model),
    ):
        yield


BUSINESS_ABLATIONS = {
    "open-quotes": (ignore_open_quotes, ["insurance", "software"]),
    "calendar": (
        partial(patch_settings, context, min_hour_days=10**9),
        ["car-rental", "delivery"],
    ),
    "items": (partial(patch_settings, item_solver, max_variances=(1e-6,) * 3), ["spare-parts", "garden-centre"]),
    "periods": (
        partial(patch, "tldp_core.demand.period_effects.create_period_terms", lambda *_: []),
        ["garden-centre", "ski-shop"],
    ),
    "anchor": (remove_anchor, ["insurance", "car-rental", "course"]),
    "price-tests": (MARKET_ABLATIONS["price-tests"], ["software", "car-rental", "course"]),
}
"""For each part, its context and the simulated businesses that it concerns."""
