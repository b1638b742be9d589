"""The reference run of a market, and the runs that continue its healthy period with an incident."""

import copy
import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.incidents.catalog import INCIDENTS, MARKETS, SCHEDULES
from benchmarks.incidents.demand import HOURS_PER_DAY
from benchmarks.incidents.deployment import Deployment
from benchmarks.incidents.simulation import NO_INCIDENT, Incident, Simulation, StepResult, compute_loss
from benchmarks.incidents.workers import create_temporary_directory

MAX_SILENT_LOSS = 0.1


class Reference(NamedTuple):
    """A market at the end of its healthy period, and the `steps` that follow if there is no incident."""

    market_name: str
    directory: Path
    simulation: Simulation
    initial_alarm_kinds: frozenset[str]
    steps: list[StepResult]


class Detection(NamedTuple):
    kind: str
    hours: float
    quote_count: int


class RunResult(NamedTuple):
    """One row of the benchmark. `verdict_step` is the first step with a wrong verdict, or else the last step."""

    incident_name: str
    market_name: str
    quotes_per_day: int
    incident_loss: float
    recovery_loss: float
    detection: Detection | None
    verdict_step: StepResult
    cpu_seconds: float

    @property
    def has_silent_loss(self) -> bool:
        return self.detection is None and max(self.incident_loss, self.recovery_loss) > MAX_SILENT_LOSS

    @property
    def has_wrong_verdict(self) -> bool:
        return self.verdict_step.has_wrong_verdict


def run_reference(
    parent_directory: Path, market_name: str, quotes_per_day: int, seed: int
) -> tuple[Reference, RunResult]:
    """Run a market with no incident, and keep its store after the healthy period in `parent_directory`.

    The `RunResult` shows the first alarm of the whole run, which is a false alarm unless the true lift is negative.
    """
    started_at, schedule = time.process_time(), SCHEDULES[quotes_per_day]
    spec = replace(MARKETS[market_name], quotes_per_day=quotes_per_day, steps_per_day=schedule.steps_per_day, seed=seed)
    directory, simulation = parent_directory / f"{market_name}-{quotes_per_day}", Simulation(spec)
    directory.mkdir()
    with closing(simulation.start_service(directory)) as service:
        healthy_steps = [simulation.run_step(service) for _ in range(schedule.healthy_days * spec.steps_per_day)]
    reference = Reference(market_name, directory, simulation, healthy_steps[-1].alarm_kinds, [])
    later_steps, _, _ = _continue_run(reference, NO_INCIDENT)
    steps = healthy_steps + later_steps
    detection = find_first_alarm(steps, [frozenset()] * len(steps), spec.step_hours)
    cpu_seconds = time.process_time() - started_at
    result = RunResult("(reference)", market_name, quotes_per_day, 0, 0, detection, _select_step(steps), cpu_seconds)
    return reference._replace(steps=later_steps), result


def run_incident(incident_name: str, reference: Reference) -> RunResult:
    """Continue a copy of `reference` with the incident `incident_name`, and compare the two runs."""
    started_at, spec = time.process_time(), reference.simulation.spec
    steps, repair_index, is_refused = _continue_run(reference, INCIDENTS[incident_name][0])
    incident_loss, recovery_loss = (
        compute_loss(steps[phase]) - compute_loss(reference.steps[phase])
        for phase in (slice(repair_index), slice(repair_index, None))
    )
    ignored_kinds = [step.alarm_kinds | reference.initial_alarm_kinds for step in reference.steps]
    return RunResult(
        incident_name,
        reference.market_name,
        spec.quotes_per_day,
        incident_loss,
        recovery_loss,
        Detection("refused", 0, 0) if is_refused else find_first_alarm(steps, ignored_kinds, spec.step_hours),
        _select_step(steps),
        time.process_time() - started_at,
    )


def find_first_alarm(
    steps: list[StepResult], ignored_kinds: list[frozenset[str]], step_hours: float
) -> Detection | None:
    """Return the first alarm in `steps` whose kind is not in that step's element of `ignored_kinds`."""
    quote_count = 0
    for index, step in enumerate(steps):
        quote_count += step.quote_count
        if kinds := step.alarm_kinds - ignored_kinds[index]:
            return Detection("+".join(sorted(kinds)), (index + 1) * step_hours, quote_count)
    return None


def _continue_run(reference: Reference, incident: Incident) -> tuple[list[StepResult], int, bool]:
    """Return the steps after the healthy period, the index of the repair, and whether the deployment was refused."""
    simulation = copy.deepcopy(reference.simulation)
    spec, schedule = simulation.spec, SCHEDULES[simulation.spec.quotes_per_day]
    duration_hours = incident.duration_hours or schedule.incident_days * HOURS_PER_DAY
    repair_hour, repair_index = simulation.hour + duration_hours, round(duration_hours / spec.step_hours)
    step_count = (schedule.incident_days + schedule.recovery_days) * spec.steps_per_day
    with create_temporary_directory() as directory:
        shutil.copytree(reference.directory, directory, dirs_exist_ok=True)
        with closing(simulation.start_service(directory)) as service:
            if not simulation.deploy_files(service, incident.deployment):
                return reference.steps, repair_index, True  # With the previous files, the run is the reference run.
            steps = [simulation.run_step(service, incident, repair_hour) for _ in range(repair_index)]
            if not simulation.deploy_files(service, Deployment()):
                raise RuntimeError(f"the service accepted {incident.deployment}, but refused the original files")
            steps += [simulation.run_step(service) for _ in range(repair_index, step_count)]
    return steps, repair_index, False


def _select_step(steps: list[StepResult]) -> StepResult:
    return next((step for step in steps if step.has_wrong_verdict), steps[-1])
