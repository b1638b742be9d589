"""Structured logging: one JSON object per line on stderr, never containing keys, passwords or covariates."""

import json
import logging
import traceback
from datetime import UTC, datetime

from tldp_pricing.errors import TldpError


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
        }
        if market_name := getattr(record, "market", None):
            entry["market"] = market_name
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)
            entry["error"] = format_error(error)
            entry["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return json.dumps(entry)


def format_error(error: BaseException) -> str:
    """Return the message of a `TldpError`, or only the class name of any other `error`.

    Messages from third-party code are omitted because they may contain request data or stored rows.
    """
    return str(error) if isinstance(error, TldpError) else type(error).__name__


def configure_logging() -> None:
    """Install the JSON handler on the root logger, at level INFO for this package and WARNING for libraries."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tldp_pricing").setLevel(logging.INFO)
    logging.captureWarnings(True)
