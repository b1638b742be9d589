"""Inject incidents into healthy markets, and measure the lost profit, the time to an alarm and wrong verdicts.

    python -m benchmarks.incidents [NAME ...] [--traffic 100 500] [--markets sales] [--jobs 2]

Each run continues a copy of a healthy market: the incident starts, is repaired, and the market recovers. Nobody
acknowledges an alarm. The columns are:

during, after   The expected profit lost in that phase, in percent of the optimum, minus the loss of the reference
                run, which has the same customers and no incident.
alarm           The first alarm that was active neither before the incident nor at the same time in the reference run,
                or "refused" if the service did not start with the edited files. `hours` and `quotes` count from the
                start of the incident to the end of the step in which the alarm appeared.
lift, verdict   The true lift in percent and the service's verdict: at the first wrong verdict, or else at the end.

The exit status is 1 if a run loses over 10% in either phase with no alarm, or reports `gain` or `loss` against the
sign of the true lift.
"""

import sys
from functools import partial

from benchmarks.incidents.catalog import INCIDENTS, MARKETS, SCHEDULES
from benchmarks.incidents.runs import MAX_SILENT_LOSS, RunResult, run_incident, run_reference
from benchmarks.incidents.workers import create_parser, create_pool, create_temporary_directory, is_selected, run_tasks

_ROW_FORMAT = "{:26} {:13} {:>7} {:>7} {:>7}  {:24} {:>5} {:>6} {:>6}  {:17} {:>5}  {}"


def print_row(result: RunResult) -> None:
    detection = result.detection
    row = _ROW_FORMAT.format(
        result.incident_name,
        result.market_name,
        result.quotes_per_day,
        f"{100 * result.incident_loss:.1f}",
        f"{100 * result.recovery_loss:.1f}",
        *((detection.kind, f"{detection.hours:.0f}", detection.quote_count) if detection else ("-", "-", "-")),
        f"{100 * result.verdict_step.true_lift:+.1f}",
        result.verdict_step.verdict or "-",
        f"{result.cpu_seconds:.1f}",
        "SILENT LOSS " * result.has_silent_loss + "WRONG VERDICT" * result.has_wrong_verdict,
    )
    print(row.rstrip(), flush=True)


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("--markets", nargs="+", choices=MARKETS, default=list(MARKETS))
    arguments = parser.parse_args()
    runs = [
        (name, market_name, quotes_per_day)
        for quotes_per_day in sorted(SCHEDULES, reverse=True)  # The longest runs start first.
        for name, (_, market_names) in INCIDENTS.items()
        for market_name in market_names
        if market_name in arguments.markets and is_selected(arguments, name, quotes_per_day)
    ]
    if not runs:
        parser.error(f"no run matches; the names are {', '.join(INCIDENTS)} and the traffic levels {list(SCHEDULES)}")
    columns = "incident market traffic during after alarm hours quotes lift verdict cpu"
    print(_ROW_FORMAT.format(*columns.split(), "").rstrip(), flush=True)
    references, results = {}, []
    with create_temporary_directory() as directory, create_pool(arguments.jobs) as pool:
        keys = dict.fromkeys(run[1:] for run in runs)
        tasks = [partial(run_reference, directory, *key, arguments.seed) for key in keys]
        for reference, result in run_tasks(pool, tasks):
            references[result.market_name, result.quotes_per_day] = reference
            results.append(result)
            print_row(result)
        for result in run_tasks(pool, [partial(run_incident, run[0], references[run[1:]]) for run in runs]):
            results.append(result)
            print_row(result)
    silent_loss_count = sum(result.has_silent_loss for result in results)
    wrong_verdict_count = sum(result.has_wrong_verdict for result in results)
    print(
        f"{len(runs)} incident runs and {len(references)} reference runs: {silent_loss_count} lost over "
        f"{MAX_SILENT_LOSS:.0%} with no alarm, and {wrong_verdict_count} had a wrong verdict; "
        f"{sum(result.cpu_seconds for result in results):.0f} s of CPU time"
    )
    return int(silent_loss_count + wrong_verdict_count > 0)


if __name__ == "__main__":
    sys.exit(main())
