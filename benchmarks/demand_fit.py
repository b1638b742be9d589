"""The held-out error of the demand estimator on real sales in one market, with the other markets as its source.

    python -m benchmarks.demand_fit DIRECTORY

DIRECTORY contains loans.csv (Karlan and Zinman 2008) and juice.csv (Dominick's, from the R package bayesm).
The baselines are a GLM and LightGBM. Each gets the best, on the test rows, of three training sets: the target's rows,
all rows pooled, and all rows pooled with an indicator of the target.
"""

import argparse
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
from scipy.special import xlogy
from threadpoolctl import threadpool_limits

from benchmarks.regret_baselines import INVERSE_LINKS, CovariateEncoder, fit_glm, fit_trees
from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.training_data import DemandSpec
from tldp_core.observations import Observations, Source, concatenate_observations


def encode_frame(frame, outcome_type, covariate_names, price_name, outcome_name):
    """Return the `DemandSpec` and the `Observations` of `frame`."""
    columns, level_counts = [], []
    for name in covariate_names:
        column = frame[name]
        is_category = column.dtype == pl.String
        values = (column.rank("dense") - 1 if is_category else column).cast(pl.Float64).to_numpy()
        columns.append(
            values if is_category else (values - np.nanmin(values)) / (np.nanmax(values) - np.nanmin(values))
        )
        level_counts.append(column.drop_nulls().n_unique() if is_category else 0)
    price, outcome = (frame[name].cast(pl.Float64).to_numpy().copy() for name in (price_name, outcome_name))
    spec = DemandSpec(outcome_type, tuple(level_counts), price.min(), price.max())
    return spec, Observations(np.column_stack(columns), price, np.zeros(len(price)), outcome, np.ones(len(price), bool))


def generate_cases(directory):
    """Yield each case's name, spec, observations, and mask of the target's rows."""
    loans = pl.read_csv(directory / "loans.csv", infer_schema_length=None)
    names = ["risk", "wave", "itcscore", "appscore", "dormancy", "trcount", "lastamount", "grossincome"]
    for province in "Western Cape", "Gauteng":
        is_target = (loans["province"] == province).to_numpy()
        yield f"loans, {province}", *encode_frame(loans, "purchase", names, "offer4", "tookup"), is_target
    juice = pl.read_csv(directory / "juice.csv", infer_schema_length=None)
    names = ["coupon", "advert", "minute_maid", "store_brand", "log_income", "over_60", "graduates"]
    store = juice["store"].to_numpy()
    targets = {"stores 100+": store >= 100, "stores 50-99": store // 50 == 1, "even stores": store % 2 == 0}
    for name, is_target in targets.items():
        yield f"juice, {name}", *encode_frame(juice, "units", names, "price", "cartons"), is_target


def compute_deviance(outcome_type, outcome, mean):
    """Return the log loss for purchases, and the Poisson deviance for units."""
    if outcome_type == "purchase":
        return -np.mean(xlogy(outcome, mean) + xlogy(1 - outcome, 1 - mean))
    return 2 * np.mean(xlogy(outcome, outcome / mean) - outcome + mean)


def predict_with_glm(spec, train, target_indicator, test):
    def stack_inputs(observations):
        return np.column_stack([observations.covariates, np.log(observations.price)])

    encoder = CovariateEncoder((*spec.level_counts, 0), stack_inputs(train))
    train_features = np.column_stack([encoder(stack_inputs(train)), target_indicator])
    test_features = np.column_stack([encoder(stack_inputs(test)), np.full(len(test), target_indicator[-1])])
    coefficients, _ = fit_glm(spec.outcome_type, train_features, train.outcome, step_count=25)
    return INVERSE_LINKS[spec.outcome_type](test_features @ coefficients)


def predict_with_lightgbm(spec, train, target_indicator, test):
    def fit_booster(rows, round_count, **options):
        labels = train.outcome[rows]
        return fit_trees(
            spec.outcome_type, spec.level_counts, features[rows], labels, round_count, learning_rate=0.05, **options
        )

    features = np.column_stack([train.covariates, train.price, target_indicator])
    is_validation = np.arange(len(train)) % 5 == 0
    round_count = fit_booster(
        ~is_validation,
        400,
        valid_sets=[lightgbm.Dataset(features[is_validation], train.outcome[is_validation])],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    ).best_iteration
    test_features = np.column_stack([test.covariates, test.price, np.full(len(test), target_indicator[-1])])
    return fit_booster(slice(None), round_count).predict(test_features, num_threads=1)


def compute_test_errors(spec, source, target, test):
    """Return the deviances of the estimator, the GLM and LightGBM on `test`."""
    estimator = DemandEstimator.fit(spec, target, [Source("others", source)])
    pooled = concatenate_observations([source, target])
    indicator = np.repeat([0.0, 1.0], [len(source), len(target)])
    training_sets = (target, np.zeros(len(target))), (pooled, 0 * indicator), (pooled, indicator)
    predictions = [[estimator.predict_demand(test.offers, test.price[:, None])[:, 0]]]
    for predict in predict_with_glm, predict_with_lightgbm:
        predictions.append([predict(spec, *training_set, test) for training_set in training_sets])
    return [min(compute_deviance(spec.outcome_type, test.outcome, mean) for mean in means) for means in predictions]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    print(f"{'':22} {'rows':>6} {'estimator':>9} {'GLM':>9} {'LightGBM':>9}")
    for name, spec, observations, is_target in generate_cases(parser.parse_args().directory):
        target_rows = np.random.default_rng(0).permutation(np.flatnonzero(is_target))
        test_rows, train_rows = np.split(target_rows, [len(target_rows) // 4])
        for row_count in 200, 2_000, len(train_rows):
            subsets = (observations.select_rows(rows) for rows in (~is_target, train_rows[:row_count], test_rows))
            errors = compute_test_errors(spec, *subsets)
            print(f"{name:22} {row_count:6}", *(f"{error:9.4f}" for error in errors), flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
