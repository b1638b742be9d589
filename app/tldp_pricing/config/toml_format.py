"""Formats keys, strings and key paths in TOML syntax."""

import json
import re


def format_key_path(*keys: str | int) -> str:
    """Return `keys` as a dotted TOML key. An integer is a 0-based list index, and is displayed 1-based."""
    return "".join(f"[{key + 1}]" if isinstance(key, int) else f".{format_toml_key(key)}" for key in keys)[1:]


def format_toml_key(key: str) -> str:
    """Return `key` as a bare TOML key if possible, and otherwise as a quoted key."""
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_toml_string(key)


def format_toml_string(text: str) -> str:
    """Return `text` as a TOML basic string with every control character escaped."""
    # JSON escapes are valid in TOML, but JSON does not escape DEL or the C1 control characters.
    return re.sub(r"[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))
