"""Reads and validates `tldp.toml`, and formats its errors."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tldp_pricing.config.fields import MAX_NAME_LENGTH, format_value, reject_unknown_keys
from tldp_pricing.config.market import Market
from tldp_pricing.config.root import Config
from tldp_pricing.config.sources import UNION_TAGS
from tldp_pricing.config.toml_format import format_key_path
from tldp_pricing.errors import TldpError

MAX_CONFIG_BYTES = 32 * 2**20
_MAX_KEY_PATH_LENGTH = 3 * MAX_NAME_LENGTH
_MAX_QUOTED_LINE_LENGTH = 80
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "is required; add it",
    "model_type": "must be a table, such as {{ }}",
    "dict_type": "must be a table, such as {{ }}",
    "list_type": "must be a list; for sources, write the header in double brackets",
    "tuple_type": "must be a list, such as [1, 2]",
    "float_type": "must be a number, with no quotes",
    "path_type": "must be a path, in quotes",
    "too_long": "has more entries than the limit of {max_length:,}",
    "too_short": "is empty; add at least one entry",
}
"""Replacements, in TOML terms, for pydantic's messages."""


def load_config(path: Path) -> Config:
    """Return the config in the UTF-8 file at `path`. Raises TldpError if it is unreadable, too large or invalid."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise TldpError(f"{path}: exceeds the config size limit of {MAX_CONFIG_BYTES >> 20} MB; check the path")
        return parse_config(content.decode("utf-8-sig"), path)
    except FileNotFoundError:
        raise TldpError(f"{path}: no such file; pass the path of a config, or create one with `tldp init`") from None
    except OSError as error:
        raise TldpError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TldpError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def parse_config(text: str, path: Path) -> Config:
    """Return the config in the TOML `text`. Relative source paths are resolved against the directory of `path`.

    Raises TldpError with `path` and the first invalid key.
    """
    try:
        document = tomllib.loads(text)
        markets = _merge_defaults(document)
    except tomllib.TOMLDecodeError as error:
        raise TldpError(f"{path}: not valid TOML: {error}{_quote_error_line(text, error)}") from None
    except RecursionError:
        raise TldpError(f"{path}: not valid TOML: its values are nested too deeply") from None
    except ValueError as error:
        raise TldpError(f"{path}: {error}") from None
    try:
        return Config.model_validate({"markets": markets}, context={"config_directory": path.absolute().parent})
    except ValidationError as error:
        raise TldpError(f"{path}: {_format_validation_error(error.errors()[0], document)}") from None


def _quote_error_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return the invalid line with ASCII escapes, which make a no-break space or a typographic quote visible."""
    match = re.search(r"at line (\d+)", str(error))
    if not match:
        return ""
    line = text.split("\n")[int(match[1]) - 1].rstrip("\r")
    return f": {line[:_MAX_QUOTED_LINE_LENGTH]!a}"


def _merge_defaults(document: dict[str, Any]) -> dict[str, Any]:
    reject_unknown_keys(document, ("defaults", "markets"))
    defaults, markets = document.get("defaults", {}), document.get("markets")
    if not isinstance(defaults, dict):
        raise ValueError(f"defaults must be a table, got {format_value(defaults)}; write [defaults]")
    if not markets or not isinstance(markets, dict):
        raise ValueError("no market is defined; add a [markets.NAME] table with a price range")
    try:
        reject_unknown_keys(defaults, Market.model_fields)
    except ValueError as error:
        raise ValueError(f"defaults: {error}") from None
    for name, market in markets.items():
        if not isinstance(market, dict):
            raise ValueError(
                f"{format_key_path('markets', name)} is not a table; move it under a [markets.NAME] header"
            )
    return {name: defaults | market for name, market in markets.items()}


def _format_validation_error(error: ErrorDetails, document: dict[str, Any]) -> str:
    keys = [key for key in error["loc"] if key not in (*UNION_TAGS, "[key]")]
    # An inherited value is reported under `defaults`, where the user wrote it.
    if len(keys) > 2 and keys[2] in document.get("defaults", ()) and keys[2] not in document["markets"][keys[1]]:
        keys[:2] = ["defaults"]
    context = error.get("ctx", {})
    if error["type"] == "value_error":
        message = str(context["error"])
    elif error["type"] in _MESSAGES_BY_ERROR_TYPE:
        message = _MESSAGES_BY_ERROR_TYPE[error["type"]].format(**context)
    else:
        message = f"{error['msg'].replace('Input should', 'must')}, got {format_value(error['input'])}"
    return f"{format_key_path(*keys)[:_MAX_KEY_PATH_LENGTH]}: {message}" if keys else message
