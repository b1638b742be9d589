"""The config models of a market's sources of historical data: files, a SQL query or another market."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tldp_pricing.config.currencies import CurrencyCode, TaxRate
from tldp_pricing.config.fields import CONTROL_CHARACTERS, ConfigTable, Flag, MarketName, Name, PositiveNumber
from tldp_pricing.config.text import Level
from tldp_pricing.config.value_ranges import ValueRange

Measure = Literal["sold", "units", "revenue"]
"""What a source's outcome column contains."""
MEASURES: tuple[Measure, ...] = ("sold", "units", "revenue")
DateOrder = Literal["dmy", "mdy", "ymd"]
"""The order of day, month and year in dates such as 01/02/03."""
DEMAND_MODEL_KEYS = ("timestamp", "item_id", "list_price", "set_id", "profit")
"""The source keys that only the demand model can use."""
UNION_TAGS = ("(file)", "(market)", "(column)", "(values)", "(range)")
"""The discriminator tags of this module's unions. pydantic inserts them into an error's location."""
_FILE_TAG, _MARKET_TAG, _COLUMN_TAG, _VALUES_TAG, _RANGE_TAG = UNION_TAGS
_NO_PATH = Path()
"""The `path` of a source that has a `query`."""

_AS_SEQUENCE = BeforeValidator(lambda values: values if isinstance(values, list | tuple) else [values])

FilterValues = Annotated[tuple[Level, ...], Field(min_length=1), _AS_SEQUENCE]
FilterCondition = Annotated[
    Annotated[FilterValues, Tag(_VALUES_TAG)] | Annotated[ValueRange, Tag(_RANGE_TAG)],
    Discriminator(lambda condition: _RANGE_TAG if isinstance(condition, dict | ValueRange) else _VALUES_TAG),
]
SoldColumn = Annotated[
    Annotated[str, Tag(_COLUMN_TAG)] | Annotated[dict[str, FilterValues], Tag(_VALUES_TAG)],
    Discriminator(lambda sold: _VALUES_TAG if isinstance(sold, dict) else _COLUMN_TAG),
]
"""A column of sale flags, or one column with the values that mean a sale."""


class FileSource(ConfigTable):
    """A source that reads a table from the files at `path`, or from `query`. `docs/history.md` describes each key."""

    name: Name
    path: Path = _NO_PATH
    query: str | None = None
    database_url_env: str | None = None
    price: str
    sold: SoldColumn | None = None
    units: str | None = None
    revenue: str | None = None
    cost: str | None = None
    profit: str | None = None
    timestamp: str | None = None
    date_order: DateOrder | None = None
    item_id: Annotated[tuple[str, ...], Field(max_length=10), _AS_SEQUENCE] = ()
    list_price: str | None = None
    set_id: str | None = None
    own: Flag = False
    where: Mapping[str, FilterCondition] = Field(default_factory=dict)
    where_not: Mapping[str, FilterCondition] = Field(default_factory=dict)
    currency: CurrencyCode | None = None
    price_scale: PositiveNumber = 1.0
    tax_rate: TaxRate | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    max_rows: Annotated[int, Field(strict=True, ge=1)] | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    row_type: Literal["period"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _set_default_name(cls, table: Any) -> Any:
        if isinstance(table, dict) and "name" not in table:
            return table | {"name": PurePath(str(table.get("path", "query"))).stem or "history"}
        return table

    @field_validator("path", mode="before")
    @classmethod
    def _reject_url(cls, path: Any, info: ValidationInfo) -> Any:
        # This message and the next omit the value, which may contain a password.
        if info.context and re.match(r"[\w+]{2,}://", str(path)):
            raise ValueError("must be a local path, not a URL; to read a database, set query and database_url_env")
        return path

    @field_validator("database_url_env")
    @classmethod
    def _validate_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError('must be the name of an environment variable that holds the URL, such as "WAREHOUSE_URL"')
        return name

    @field_validator("path")
    @classmethod
    def _resolve_path(cls, path: Path, info: ValidationInfo) -> Path:
        if CONTROL_CHARACTERS.search(str(path)):
            raise ValueError(
                f"{str(path)!r} contains a control character; write the path with forward slashes, or in single quotes"
            )
        return Path(info.context["config_directory"], path) if info.context else path

    @model_validator(mode="after")
    def _validate_location(self) -> Self:
        if (self.path == _NO_PATH) == (self.query is None):
            raise ValueError("set exactly one of path, query and market")
        if (self.query is None) != (self.database_url_env is None):
            raise ValueError("set both query and database_url_env, the environment variable that holds the URL")
        if self.query is not None and not self.query.strip():
            raise ValueError("query is empty; write a SELECT statement")
        if self.query and (self.sheet or self.encoding):
            raise ValueError("sheet and encoding apply to a file, not to a query; remove them")
        return self

    @model_validator(mode="after")
    def _validate_measure(self) -> Self:
        if sum(getattr(self, measure) is not None for measure in MEASURES) != 1:
            raise ValueError('set exactly one of sold, units and revenue to the outcome column, such as sold = "COL"')
        if isinstance(self.sold, dict) and len(self.sold) != 1:
            raise ValueError(f'sold must name one column, as in sold = {{ COL = "VALUE" }}; got {len(self.sold)}')
        return self

    @property
    def location(self) -> str:
        """The origin of the rows, for messages."""
        return f"the query on {self.database_url_env}" if self.query else str(self.path)

    @property
    def measure(self) -> tuple[Measure, str]:
        """The measure that is set, and the name of its column."""
        if isinstance(self.sold, dict):
            return "sold", next(iter(self.sold))
        return next((measure, column) for measure in MEASURES if (column := getattr(self, measure)) is not None)

    @property
    def sold_values(self) -> tuple[str, ...]:
        """The values of the outcome column that mean a sale; empty unless `sold` is a table."""
        return next(iter(self.sold.values())) if isinstance(self.sold, dict) else ()


class MarketSource(ConfigTable):
    """A source that copies the observations of the market named `market`."""

    market: MarketName
    name: Name
    own: Flag = False
    price_scale: PositiveNumber = 1.0

    @model_validator(mode="before")
    @classmethod
    def _set_default_name(cls, table: Any) -> Any:
        return {"name": table.get("market")} | table if isinstance(table, dict) else table


def _get_union_tag(source: Any) -> str:
    is_market_source = isinstance(source, MarketSource) or (isinstance(source, dict) and "market" in source)
    return _MARKET_TAG if is_market_source else _FILE_TAG


AnySource = Annotated[
    Annotated[FileSource, Tag(_FILE_TAG)] | Annotated[MarketSource, Tag(_MARKET_TAG)], Discriminator(_get_union_tag)
]
