"""The percentage of the optimal profit that the service and three baselines lose in each simulated business.

    python -m benchmarks.businesses [--seeds 2] [--policy NAME] [--ablate [PART ...]] [--rerun] [BUSINESS ...]

Each finished run is saved in --output and is not repeated, unless --rerun is given. A baseline is reported at its
best setting for each business. --ablate compares the service with and without each part.
"""

import argparse
import json
import time
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.ablations import BUSINESS_ABLATIONS
from benchmarks.business_baselines import GlmPricer, LightGbmPricer
from tldp_pricing.evaluation.businesses.registry import BUSINESSES
from tldp_pricing.evaluation.businesses.service_pricer import create_service_pricer
from tldp_pricing.evaluation.businesses.simulation import create_list_pricer, simulate_business


def create_factory(pricer_class, **settings):
    return lambda briefing: nullcontext(pricer_class(briefing, **settings))


POLICIES = {
    "list-price": {"default": create_list_pricer},
    "lightgbm": {
        "small": create_factory(LightGbmPricer, leaf_count=6, epsilon=0.03),
        "large": create_factory(LightGbmPricer, leaf_count=16, epsilon=0.06),
    },
    "glm-thompson": {
        "linear": create_factory(GlmPricer, uses_log_price=False, has_curvature=False, exploration_scale=0.5),
        "flexible": create_factory(
            GlmPricer, uses_log_price=False, has_curvature=True, exploration_scale=0.3, is_flexible=True
        ),
        "log-quadratic": create_factory(GlmPricer, uses_log_price=True, has_curvature=True, exploration_scale=0.5),
    },
    "service": {"default": create_service_pricer},
}


def format_key(business_name, policy_name, setting_name, seed):
    return f"{business_name}/{policy_name}/{setting_name}/{seed}"


def compute_loss(results, business_name, policy_name, seed_count):
    """Return the percentage lost at the policy's best setting, or NaN if a run is missing."""
    losses = []
    for setting_name in POLICIES[policy_name]:
        keys = [format_key(business_name, policy_name, setting_name, seed) for seed in range(seed_count)]
        profit, optimal_profit = np.sum([results.get(key, (np.nan, np.nan)) for key in keys], axis=0)
        losses.append(100 - 100 * profit / optimal_profit)
    return np.min(losses)


def print_table(results, business_names, seed_count):
    losses = np.array([[compute_loss(results, name, each, seed_count) for each in POLICIES] for name in business_names])
    losses = np.column_stack([losses, losses[:, :-1].min(axis=1)])
    print(f"{'% of optimum lost':18}", *(f"{name:>13}" for name in (*POLICIES, "best baseline")))
    for name, row in zip((*business_names, "mean"), (*losses, losses.mean(axis=0)), strict=True):
        print(f"{name:18}", *(f"{loss:13.1f}" for loss in row))
    print(f"service / best baseline: {losses[:, -2].mean() / losses[:, -1].mean():.2f}")


def print_ablation(results, parts, seed_count):
    def list_losses(name, setting_name):
        runs = (results[format_key(name, "service", setting_name, seed)] for seed in range(seed_count))
        return np.array([100 - 100 * profit / optimal_profit for profit, optimal_profit in runs])

    for part in parts:
        names = BUSINESS_ABLATIONS[part][1]
        increases = np.array([list_losses(name, f"no-{part}") - list_losses(name, "default") for name in names])
        details = ", ".join(f"{name} {row.mean():+.1f}" for name, row in zip(names, increases, strict=True))
        standard_error = increases.std(ddof=1) / increases.size**0.5
        print(f"no {part}: {increases.mean():+.1f} ± {standard_error:.1f} points in {increases.size} runs ({details})")


def list_runs(arguments, parts):
    """Yield the business, policy and setting names of each run, with its pricer factory and its context."""
    policy_names = ["service"] if parts else arguments.policy or POLICIES
    for name, policy_name in product(arguments.names, policy_names):
        for setting_name, create_pricer in POLICIES[policy_name].items():
            yield (name, policy_name, setting_name), create_pricer, nullcontext
    for part in parts:
        disable_part, names = BUSINESS_ABLATIONS[part]
        yield from (((name, "service", f"no-{part}"), create_service_pricer, disable_part) for name in names)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="BUSINESS", default=list(BUSINESSES))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--policy", action="append", choices=list(POLICIES), help="repeatable; default: all")
    parser.add_argument("--ablate", nargs="*", choices=list(BUSINESS_ABLATIONS), help="default: all parts")
    parser.add_argument("--rerun", action="store_true")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("business_results.json"))
    arguments = parser.parse_args()
    if unknown_names := sorted(set(arguments.names) - BUSINESSES.keys()):
        parser.error(f"unknown businesses {unknown_names}; choose from {list(BUSINESSES)}")
    parts = [] if arguments.ablate is None else arguments.ablate or list(BUSINESS_ABLATIONS)
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    for (names, create_pricer, create_context), seed in product(list_runs(arguments, parts), range(arguments.seeds)):
        if (key := format_key(*names, seed)) in results and not arguments.rerun:
            continue
        started_at = time.process_time()
        with create_context():
            result = simulate_business(BUSINESSES[names[0]], create_pricer, seed)
        loss = 1 - result.profit / result.optimal_profit
        print(f"{key}: {loss:.1%} lost, {time.process_time() - started_at:.1f} CPU seconds", flush=True)
        results[key] = [round(amount, 2) for amount in result]
        lines = (f"{json.dumps(each)}: {json.dumps(results[each])}" for each in sorted(results))
        arguments.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if parts:
        print_ablation(results, parts, arguments.seeds)
    else:
        print_table(results, arguments.names, arguments.seeds)


if __name__ == "__main__":
    main()
