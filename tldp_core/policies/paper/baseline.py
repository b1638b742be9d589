"""The base class of the paper's two baselines, which ignore sources and keep their state in fixed-size arrays."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from tldp_core.arrays import NamedArrays
from tldp_core.observations import Observations, Source
from tldp_core.policies.base import PartitionCells, PolicyConfig, SourceReport
from tldp_core.policies.paper.rewards import create_reward_scale


class BaselinePolicy:
    """Implements the methods of `Policy` that do not depend on the algorithm."""

    uses_recent_only: ClassVar[bool] = False
    model: Any
    """A named tuple of arrays, which the subclass creates and its kernels update in place."""

    def __init__(self, config: PolicyConfig) -> None:
        self.config = config
        self.reward_scale = create_reward_scale(config, np.empty(0))
        self.source_count = 0

    @classmethod
    def from_sources(cls, config: PolicyConfig, sources: Sequence[Source]) -> Self:
        policy = cls(config)
        policy.source_count = len(sources)
        return policy

    @classmethod
    def from_state(cls, config: PolicyConfig, state: NamedArrays, load_sources: Callable[[], Sequence[Source]]) -> Self:
        policy = cls(config)
        policy.source_count, policy.reward_scale = int(state["source_count"]), state["reward_scale"].copy()
        policy.model = policy.model._make(state[name].copy() for name in policy.model._fields)
        return policy

    def export_state(self) -> NamedArrays:
        arrays = self.model._asdict() | {"reward_scale": self.reward_scale, "source_count": self.source_count}
        return {name: np.array(array) for name, array in arrays.items()}

    def is_refit_due(self) -> bool:
        return False

    def refit(self, sources: Sequence[Source], recent_observations: Observations) -> None:
        """Do nothing: `add_observations` performs the whole update."""

    def get_source_reports(self) -> list[SourceReport]:
        return [SourceReport(trust=0.0)] * self.source_count

    def get_partition_cells(self) -> PartitionCells:
        return PartitionCells(np.empty((0, len(self.config.level_counts) + 1)), np.empty(0), np.empty(0), np.empty(0))
