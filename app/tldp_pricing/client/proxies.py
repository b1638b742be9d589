"""Proxy selection from the environment. httpx's own ignores a CIDR range in NO_PROXY, or fails on an IPv6 one."""

import logging
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies

import httpx

# A proxy cannot reach this host's loopback interface, and must not receive its traffic.
_LOOPBACK_ENTRIES = ("localhost", "127.0.0.0/8", "::1")

logger = logging.getLogger("tldp_pricing.client")


def select_proxy(url: httpx.URL) -> httpx.Proxy | None:
    """Return the proxy for `url`, or None for a direct connection. An unsupported proxy is ignored with a warning."""
    settings = getproxies()
    scheme = url.scheme if settings.get(url.scheme) else "all"
    no_proxy_entries = (*_LOOPBACK_ENTRIES, *settings.get("no", "").lower().replace(",", " ").split())
    if not (proxy_url := settings.get(scheme)) or any(_matches_entry(url, entry) for entry in no_proxy_entries):
        return None
    try:
        proxy = httpx.Proxy(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        httpx.HTTPTransport(proxy=proxy, verify=False).close()  # Raises ImportError for SOCKS without socksio.
    except (ValueError, ImportError, httpx.InvalidURL):
        # The value is omitted because it can contain a password.
        logger.warning(
            "%s_PROXY is ignored: it must be an http or https URL, or a socks5 URL with httpx[socks] installed",
            scheme.upper(),
        )
        return None
    return proxy


def _matches_entry(url: httpx.URL, entry: str) -> bool:
    """Return whether `url` matches a NO_PROXY `entry`: "*", a CIDR range, or a host with optional scheme and port."""
    if entry == "*":
        return True
    with suppress(ValueError):
        return ip_address(url.host) in ip_network(entry.strip("[]"), strict=False)
    with suppress(httpx.InvalidURL, ValueError):
        scheme, _, authority = entry.rpartition("://")
        pattern = httpx.URL(f"all://{authority.lstrip('*.')}")
        return (
            scheme in ("", "all", url.scheme)
            and pattern.port in (None, url.port or (443 if url.scheme == "https" else 80))
            and f".{url.host.rstrip('.')}".endswith(f".{pattern.host.rstrip('.')}")
        )
    return False
