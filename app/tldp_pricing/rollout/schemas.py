"""The models of `GET /config/versions` and `tldp check --database`. Field names are public and stored JSON keys."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field, JsonValue

MarketAction = Literal["added", "changed", "renamed", "removed", "restored"]
ExperimentAction = Literal["started", "restarted", "suspended"]


class SettingDifference(BaseModel):
    """A key of a market whose effective value differs. A null value means that the key is not set."""

    key: str
    before: JsonValue
    after: JsonValue


class SourceDifference(BaseModel):
    """A source whose stored rows differ. A null count means that the market does not have the source."""

    name: str
    rows_before: int | None
    rows_after: int | None


class MarketDifference(BaseModel):
    """The effect of a config on one market."""

    name: str
    action: MarketAction = Field(description="`restored` if a removed market is added again")
    previous_name: str | None = None
    is_model_rebuilt: bool = False
    experiment: ExperimentAction | None = Field(default=None, description="`suspended` if `holdout` becomes 0")
    starts_phase: bool = False
    settings: list[SettingDifference] = Field(default_factory=list)
    omitted_setting_count: int = 0
    sources: list[SourceDifference] = Field(default_factory=list)


class ConfigVersion(BaseModel):
    """An applied config, as its differences from the previous one."""

    version: int
    applied_at: datetime
    markets: list[MarketDifference]
    omitted_market_count: int = 0


class ConfigVersions(BaseModel):
    versions: list[ConfigVersion] = Field(description="Newest first")
    next: int | None = Field(description="Pass as `before` for the next page; null on the last")


class MarketImpact(MarketDifference):
    """A `MarketDifference` that is not applied yet, with its effect on the market's current customers."""

    open_quote_count: int
    released_hold_count: int
    warnings: list[str]


class DryRun(BaseModel):
    """The result of comparing a config with a store. `error` is the reason for which the config would be refused."""

    is_accepted: bool
    error: str | None = None
    markets: list[MarketImpact] = Field(default_factory=list)
    unchanged_markets: list[str] = Field(default_factory=list)
