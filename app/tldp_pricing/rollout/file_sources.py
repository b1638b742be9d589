"""Loading of a market's file sources, with the stored rows as the fallback for a file that has become invalid."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tldp_core.observations import Source
from tldp_pricing.config import Covariate, FileSource
from tldp_pricing.datasets import FileCache, LoadedSource, load_market
from tldp_pricing.datasets.error_context import prefix_errors
from tldp_pricing.datasets.renamed_columns import map_renamed_columns
from tldp_pricing.errors import TldpError
from tldp_pricing.markets.definitions import MarketDefinition
from tldp_pricing.rollout.source_conversion import convert_source
from tldp_pricing.rollout.stored_markets import StoredMarket
from tldp_pricing.schemas import AlarmEvidence, Skip
from tldp_pricing.store.database import Store
from tldp_pricing.training.sources import (
    SourceMetadata,
    StoredSource,
    read_metadata,
    read_stored_source,
    serialize_source,
)

MIN_ROW_FRACTION = 0.5
"""A file is invalid if it has fewer usable rows than this fraction of the stored rows."""

log = logging.getLogger(__name__)


class SourceProblem(NamedTuple):
    """Why a file cannot replace the stored rows. `row_count` is its number of usable rows: 0 if loading fails."""

    cause: str
    row_count: int
    stored_row_count: int

    @property
    def detail(self) -> str:
        return f"The {self.stored_row_count:,} stored rows stay in use, because the source is invalid: {self.cause}"

    @property
    def evidence(self) -> AlarmEvidence:
        return {"rows": self.row_count, "stored_rows": self.stored_row_count}


class FileSources(NamedTuple):
    """A market with resolved covariates, its file sources by name, and the problem of each that uses stored rows."""

    market: MarketDefinition
    sources: dict[str, StoredSource]
    problems: dict[str, SourceProblem]


class FileSourceLoader:
    """Loads the file sources of the market `name`, whose stored version is `stored`."""

    def __init__(
        self,
        store: Store,
        file_cache: FileCache,
        name: str,
        stored: StoredMarket | None,
        known_covariates: Mapping[str, Covariate],
    ) -> None:
        self._store = store
        self._file_cache = file_cache
        self._name = name
        self._stored = stored
        self._known_covariates = known_covariates

    def load_sources(self, market: MarketDefinition, accepted_names: Collection[str]) -> FileSources:
        """Return the file sources of `market`. Raises TldpError if an invalid source has no stored rows to use.

        A source in `accepted_names` is loaded whatever its size, and has no rows if its file is unusable.
        """
        file_sources = [source for source in market.sources if isinstance(source, FileSource)]
        if self._stored is None:
            return self._load_files(market, file_sources)
        with self._store.begin_read() as connection:
            metadata = {each.name: each for each in read_metadata(connection, self._stored.id) if not each.origin}
        with suppress(TldpError):
            result = self._load_files(market, file_sources)
            if not any(
                name in metadata and _has_lost_most_rows(source.metadata.row_count, metadata[name])
                for name, source in result.sources.items()
            ):
                return result
        previous, problems = self._stored.market, {}
        for source in file_sources:
            if source.name not in metadata:
                continue
            problem = self._find_accidental_problem(source, metadata[source.name], market, previous)
            if problem and not (problem.row_count and source.name in accepted_names):
                problems[source.name] = problem
        result = self._load_files(market, [source for source in file_sources if source.name not in problems])
        for source in file_sources:
            if problem := problems.get(source.name):
                with self._store.begin_read() as connection:
                    stored_source = read_stored_source(connection, metadata[source.name])
                if source.name in accepted_names or not problem.stored_row_count:
                    stored_source = _remove_rows(stored_source)
                    log.warning("source %s has no rows: %s", source.name, problem.cause, extra={"market": self._name})
                else:
                    result.problems[source.name] = problem
                    log.error("source %s: %s", source.name, problem.detail, extra={"market": self._name})
                with prefix_errors(f"market {self._name!r}, source {source.name!r}"):
                    result.sources[source.name] = convert_source(stored_source, source, previous, result.market)
        return result

    def _find_accidental_problem(
        self, source: FileSource, metadata: SourceMetadata, market: MarketDefinition, previous: MarketDefinition
    ) -> SourceProblem | None:
        """Return the problem of `source`, unless an edit of the config caused it."""
        previous_source = next(each for each in previous.sources if each.name == source.name)
        if not isinstance(previous_source, FileSource) or _get_settings(previous_source) != _get_settings(source):
            return None
        problem = self._find_problem(source, metadata, market)
        # If the previous definition can still load the file, the cause is the edit of the market.
        previous_source = previous_source.model_copy(update={"path": source.path})
        return problem if problem and self._find_problem(previous_source, metadata, previous) else None

    def _find_problem(
        self, source: FileSource, metadata: SourceMetadata, market: MarketDefinition
    ) -> SourceProblem | None:
        try:
            _, (loaded,) = self._read_files(market, [source])
        except TldpError as error:
            return SourceProblem(str(error), 0, metadata.row_count)
        if not _has_lost_most_rows(row_count := len(loaded.observations), metadata):
            return None
        cause = f"source {source.name!r}: {source.location} has only {row_count:,} usable rows"
        return SourceProblem(cause, row_count, metadata.row_count)

    def _load_files(self, market: MarketDefinition, sources: Sequence[FileSource]) -> FileSources:
        covariates, loaded_sources = self._read_files(market, sources)
        stored_sources = {loaded.name: self._serialize_source(loaded) for loaded in loaded_sources}
        return FileSources(market.model_copy(update={"covariates": covariates}), stored_sources, {})

    def _read_files(
        self, market: MarketDefinition, sources: Sequence[FileSource]
    ) -> tuple[dict[str, Covariate], list[LoadedSource]]:
        mapped_sources = []
        for source in sources:
            with prefix_errors(f"market {self._name!r}, source {source.name!r}"):
                table = self._file_cache.load_source_table(source)
            mapped_sources.append(map_renamed_columns(source, table, market.covariate_aliases))
        market = market.model_copy(update={"sources": mapped_sources})
        resolved_market, loaded_sources = load_market(self._name, market, self._file_cache, self._known_covariates)
        return resolved_market.covariates, loaded_sources

    def _serialize_source(self, loaded: LoadedSource) -> StoredSource:
        for warning in loaded.warnings:
            log.warning("source %s: %s", loaded.name, warning, extra={"market": self._name})
        source = Source(loaded.name, loaded.observations, loaded.is_target_history)
        skips = [Skip.model_validate(skip.to_json()) for skip in loaded.skips]
        return serialize_source(source, loaded.skipped_row_count, skips, items=loaded.items)


def _has_lost_most_rows(row_count: int, metadata: SourceMetadata) -> bool:
    return row_count < MIN_ROW_FRACTION * metadata.row_count


def _get_settings(source: FileSource) -> FileSource:
    """Omit the directory, which can differ between replicas, and `columns`, which changes with the covariates."""
    return source.model_copy(update={"path": source.path.name, "columns": {}})


def _remove_rows(stored: StoredSource) -> StoredSource:
    source = stored.to_source()
    return serialize_source(
        Source(source.name, source.observations.select_rows(slice(0)), source.is_target_history), 0, []
    )
