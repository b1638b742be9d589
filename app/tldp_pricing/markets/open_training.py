"""The record of which quotes above the watermark the stored model has been trained on."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import ConfigDict, with_config

_MAX_REMEMBERED_RETRACTIONS = 8


class OpenTrainingPosition(NamedTuple):
    """The values that a training job read; see `OpenTraining`."""

    end_ordinal: int
    report_count: int
    retraction_count: int
    trained_at: float


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True)
class OpenTraining:
    """Field names are stored JSON keys. A retraction voids, erases, amends or excludes a quote above the watermark.

    Attributes:
        end_ordinal: No quote with this or a higher ordinal has been trained on while above the watermark.
        report_count: The market's number of informative reports at the last refit.
        trained_at: The Unix time of that refit.
        retraction_count: The number of retractions so far.
        retracted_ordinals: The ordinals of the latest retractions, for a job that was running meanwhile.
    """

    end_ordinal: int = 0
    report_count: int = 0
    trained_at: float = 0.0
    retraction_count: int = 0
    retracted_ordinals: list[int] = field(default_factory=list)

    def record_retraction(self, ordinal: int) -> bool:
        """Record the retraction of the quote with `ordinal`. Return True if the stored model may contain it."""
        self.retraction_count += 1
        self.retracted_ordinals = [*self.retracted_ordinals, ordinal][-_MAX_REMEMBERED_RETRACTIONS:]
        return ordinal < self.end_ordinal

    def record_position(self, position: OpenTrainingPosition) -> bool:
        """Record a finished job. Return True if it may have trained on a quote that was retracted while it ran."""
        self.end_ordinal = max(self.end_ordinal, position.end_ordinal)
        self.report_count, self.trained_at = position.report_count, position.trained_at
        missed_count = self.retraction_count - position.retraction_count
        if not missed_count or not position.end_ordinal:
            return False
        ordinals = self.retracted_ordinals
        return missed_count > len(ordinals) or min(ordinals[-missed_count:]) < position.end_ordinal
