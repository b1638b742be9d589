"""The alarms that are stored in a market's state, so that every replica reports them and a restart keeps them."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

from tldp_pricing.schemas import AlarmEvidence, AlarmKind

EXPERIMENT_ALARM_KINDS: tuple[AlarmKind, ...] = ("sample_ratio", "lift_invalid", "negative_lift")


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class AlarmRecord:
    """One active alarm. Field names are stored JSON keys.

    Attributes:
        kind: Selects the severity and the recommended action.
        subject: Distinguishes alarms of one kind, such as the name of a source or a covariate.
        started_at: The Unix time at which it was raised.
        detail: A sentence that states what was observed.
        evidence: The values in `detail`, by name.
        is_acknowledged: The operator has accepted the change, and the detector has yet to act on that.
    """

    kind: AlarmKind
    subject: str
    started_at: float
    detail: str
    evidence: AlarmEvidence
    is_acknowledged: bool = False


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class ActiveAlarms:
    """A market's stored alarms, with at most one per kind and subject."""

    records: list[AlarmRecord] = field(default_factory=list)

    def find_alarm(self, kind: AlarmKind, subject: str = "") -> AlarmRecord | None:
        """Return the active alarm with `kind` and `subject`, or None."""
        return next((record for record in self.records if (record.kind, record.subject) == (kind, subject)), None)

    def raise_alarm(self, kind: AlarmKind, now: float, detail: str, evidence: AlarmEvidence, subject: str = "") -> bool:
        """Start the alarm at the Unix time `now`, or update its detail and evidence. Return True if it is new."""
        if record := self.find_alarm(kind, subject):
            record.detail, record.evidence = detail, evidence
            return False
        self.records.append(AlarmRecord(kind, subject, now, detail, evidence))
        return True

    def clear_alarm(self, kind: AlarmKind, subject: str | None = None) -> None:
        """Remove the alarm of `kind` with `subject` or, if `subject` is None, every alarm of `kind`."""
        self.records = [each for each in self.records if each.kind != kind or subject not in (None, each.subject)]
