"""The claims that section 5.1 of the paper makes about its figures, tested on the reproduced figures."""

import numpy as np

from tldp_core.arrays import FloatArray
from tldp_pricing.evaluation.experiments.figures import ABE, EXUCB, SCENARIO_BY_FIGURE, TARGET_ONLY_TLDP, TLDP, Figure
from tldp_pricing.evaluation.experiments.statistics import ClaimResult, evaluate_claims, fit_slopes

_MAX_STABLE_RATIO = 1.25
"""The paper's "relatively stable" is tested as: the ratio of any two mean regrets is below this value."""


def evaluate_figure_claims(figure_number: int, figure: Figure) -> list[ClaimResult]:
    """Return the verdict on each claim for `figure`. The claim texts appear in the `--json` output."""
    regret, horizons = figure["n_q"].regret, figure["n_q"].x_values[:, None]
    tldp, target_only, abe, exucb = (regret[method] for method in (TLDP, TARGET_ONLY_TLDP, ABE, EXUCB))
    baselines = np.array([target_only, abe, exucb])
    # ExUCB's linear model is correctly specified in Scenario 1 only, so the claimed ordering reverses in Scenario 2.
    sign = 1 if SCENARIO_BY_FIGURE[figure_number].startswith("1") else -1
    return evaluate_claims(
        {
            "TLDP loses least at every horizon": baselines - tldp,
            "ExUCB beats ABE in Scenario 1 and trails it in 2": sign * (abe - exucb),
            "ExUCB beats target-only TLDP in Scenario 1 and trails it in 2": sign * (target_only - exucb),
            "All four methods lose more as the horizon grows": list(map(fit_slopes, [tldp, *baselines])),
            "TLDP's regret grows the most slowly": list(map(fit_slopes, baselines - tldp)),
            "TLDP's regret grows sublinearly": -fit_slopes(tldp / horizons),
            "So does target-only TLDP's": -fit_slopes(target_only / horizons),
            "More source rows lower TLDP's regret": -fit_slopes(figure["n_p"].regret[TLDP]),
            "A larger γ raises it": fit_slopes(figure["gamma"].regret[TLDP]),
            "A larger κ lowers it": -fit_slopes(figure["kappa"].regret[TLDP]),
            "It is stable in C_I (within 25%)": _compute_stability_contrasts(figure["c_i"].regret[TLDP]),
            "It is stable in C_r (within 25%)": _compute_stability_contrasts(figure["c_r"].regret[TLDP]),
        }
    )


def _compute_stability_contrasts(regret: FloatArray) -> FloatArray:
    """Return `_MAX_STABLE_RATIO * regret[i] - regret[j]` for every pair of rows."""
    return _MAX_STABLE_RATIO * regret[:, None] - regret
