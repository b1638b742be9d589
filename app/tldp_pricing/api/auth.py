"""Authentication by API key, and authorization by role."""

import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from ipaddress import ip_address
from itertools import combinations
from typing import Literal, Self
from urllib.parse import urlsplit

from tldp_pricing.errors import MAX_ECHOED_LENGTH, ForbiddenError, TldpError, UnauthorizedError

Role = Literal["anonymous", "checkout", "reader", "admin"]

_KEY_VARIABLES = ("TLDP_API_KEY", "TLDP_ADMIN_KEY", "TLDP_READ_KEY")
"""In the order of the fields of `ApiKeys`."""
_CHECKOUT_PATHS = ("/quote", "/feedback", "/customers/link")
_CHECKOUT_PATH_PREFIXES = ("/quote/", "/feedback/", "/quotes/")
_INVENTORY_PATH_PATTERN = re.compile(r"/markets/[^/]+/inventory(/history)?")
"""The checkout key may call these routes, and the read key may GET them."""
_READER_PATH_PATTERNS = {
    "GET": re.compile(
        r"/markets(/[^/]+(/(audit|items|phases|report))?)?|/metrics|/config/versions|/clock|/openapi\.json"
    ),
    "POST": re.compile(r"/markets/[^/]+/curve"),
}
"""The allowlist of the read key, by method. These routes write nothing and return no individual quote."""
_PROXY_HEADER_PREFIXES = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via", b"true-client-ip", b"cf-connecting-ip")


@dataclass(frozen=True)
class ApiKeys:
    """SHA-256 digests of the configured keys. Digests compare in constant time and cannot leak a key into a log."""

    api_digest: bytes | None = field(default=None, repr=False)
    admin_digest: bytes | None = field(default=None, repr=False)
    read_digest: bytes | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        """Read `TLDP_API_KEY`, `TLDP_ADMIN_KEY` and `TLDP_READ_KEY`. An empty value counts as unset.

        Raises `TldpError` if two have the same value, or if only `TLDP_READ_KEY` is set.
        """
        keys = {variable: os.environ.get(variable, "").strip() for variable in _KEY_VARIABLES}
        for variable, other_variable in combinations(keys, 2):
            if keys[variable] and keys[variable] == keys[other_variable]:
                raise TldpError(
                    f"{variable} equals {other_variable}, which would give one role the permissions of the other. "
                    "Set them to different values."
                )
        if [variable for variable, key in keys.items() if key] == ["TLDP_READ_KEY"]:
            raise TldpError(
                "TLDP_READ_KEY is the only key, so no caller could request a quote. "
                "Also set TLDP_API_KEY and TLDP_ADMIN_KEY."
            )
        return cls(*(_hash_key(os.fsencode(key)) if key else None for key in keys.values()))

    @property
    def is_required(self) -> bool:
        """Whether any key is configured, in which case requests must authenticate."""
        return bool(self.api_digest or self.admin_digest or self.read_digest)

    def get_role(self, key: bytes) -> Role:
        """Return the role that `key` grants."""
        digest = _hash_key(key)
        is_admin_key = hmac.compare_digest(digest, self.admin_digest or b"")
        is_api_key = hmac.compare_digest(digest, self.api_digest or b"")
        is_read_key = hmac.compare_digest(digest, self.read_digest or b"")
        return "admin" if is_admin_key else "checkout" if is_api_key else "reader" if is_read_key else "anonymous"

    def check_host(self, host: str) -> None:
        """Raise `TldpError` if the bind address `host` is not loopback and no key is configured."""
        if not self.is_required and not is_loopback(host):
            raise TldpError(
                f"--host {host} would expose the service to the network without authentication. "
                "Set TLDP_API_KEY and TLDP_ADMIN_KEY, or serve on 127.0.0.1."
            )


def authenticate_request(keys: ApiKeys, headers: Mapping[bytes, bytes], http_version: str) -> Role:
    """Return the role of the request with the given `headers`.

    If no key is configured, a local request is admin, and a non-loopback `Host`, a cross-site `Origin` or a proxied
    request raises `ForbiddenError`.
    """
    if keys.is_required:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        return keys.get_role(key.strip()) if scheme.lower() == b"bearer" else "anonymous"
    # Loopback access is the only credential here, so block DNS rebinding and cross-site requests from a browser.
    host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
    if not _is_loopback_header(host):
        raise ForbiddenError("Host: without keys only localhost is served; set TLDP_API_KEY and TLDP_ADMIN_KEY")
    if origin is not None and origin.partition(b"://")[2] != host:
        raise ForbiddenError("Origin: cross-origin requests are not allowed; Origin must match Host")
    if _is_proxied(headers, http_version):
        raise ForbiddenError(
            "the request came through a proxy, and without keys only direct local requests are served; "
            "set TLDP_API_KEY and TLDP_ADMIN_KEY"
        )
    return "admin"


def authorize_request(role: Role, method: str, path: str) -> None:
    """Raise `UnauthorizedError` or `ForbiddenError` unless `role` may access `path` (admin-only by default)."""
    if role == "admin":
        return
    if role == "anonymous":
        raise UnauthorizedError("Authorization: send `Bearer KEY`, with the service's TLDP_API_KEY or TLDP_ADMIN_KEY")
    if (role == "checkout" or method == "GET") and _INVENTORY_PATH_PATTERN.fullmatch(path):
        return
    if role == "reader":
        if not (method in _READER_PATH_PATTERNS and _READER_PATH_PATTERNS[method].fullmatch(path)):
            raise ForbiddenError(
                f"Authorization: TLDP_READ_KEY does not authorize {method} {path[:MAX_ECHOED_LENGTH]}, because it can "
                "neither write nor read individual quotes; use TLDP_ADMIN_KEY, or TLDP_API_KEY for a checkout route"
            )
    elif not (path in _CHECKOUT_PATHS or path.startswith(_CHECKOUT_PATH_PREFIXES)):
        raise ForbiddenError(
            f"Authorization: {method} {path[:MAX_ECHOED_LENGTH]} requires TLDP_ADMIN_KEY; "
            "the API key grants access to the checkout routes only"
        )


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _is_proxied(headers: Mapping[bytes, bytes], http_version: str) -> bool:
    # A bare nginx `proxy_pass` adds no forwarding header, but sends HTTP/1.0 with a redundant `Connection: close`.
    is_nginx_default = http_version == "1.0" and headers.get(b"connection") == b"close"
    return is_nginx_default or any(name.startswith(_PROXY_HEADER_PREFIXES) for name in headers)


@lru_cache(maxsize=64)
def _is_loopback_header(host_header: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header.decode('latin-1')}").hostname or "")
    except ValueError:
        return False


def _hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
