"""Database URLs, in SQLAlchemy's syntax and in libpq's, which adds host lists and socket directories."""

import re
from urllib.parse import unquote

import sqlalchemy as sa

_POSTGRESQL_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://"
    # A password can contain / and ?, so an @ ends it unless the @ follows /DATABASE?KEY=.
    r"(?P<credentials>(?![^@?]*/[^@?]*\?\w+=)[^@]*@)?"
    r"(?P<addresses>[^/?@]*)(?P<path>(?:/[^?@]*)?)(?P<query>(?:\?\w+=.*|\?)?)"
)
_ADDRESS = re.compile(r"(?:\[(?P<ipv6_host>[^\]]+)\]|(?P<host>[^:]*))(?::(?P<port>\d*))?")


def parse_database_url(text: str) -> sa.URL:
    """Parse `text`, and select the psycopg driver for PostgreSQL. Raises ValueError, without `text`, if it is invalid.

    A host list or a socket directory is moved to the query keys `host` and `port`, where SQLAlchemy accepts it.
    """
    try:
        return _parse_postgresql_url(text) if text.startswith("postgres") else sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise ValueError("invalid database URL") from None


def format_database_url(url: sa.URL) -> str:
    """Return `url` for messages, without its password and without query keys other than `host` and `port`."""
    address = {key: value for key, value in url.query.items() if key in ("host", "port")}
    return unquote(str(url.set(query=address))) if address else str(url.set(query={}))


def _parse_postgresql_url(text: str) -> sa.URL:
    # A second unescaped @ does not match. The rest of the password would be the host, and appear in error messages.
    if not (match := _POSTGRESQL_URL.fullmatch(text)):
        raise ValueError
    query_text = match["query"].replace("@", "%40")
    url = sa.make_url(f"postgresql+psycopg://{match['credentials'] or ''}{match['path']}{query_text}")
    hosts, ports = zip(*map(_parse_address, match["addresses"].split(",")), strict=True)
    if len(hosts) == 1 and not hosts[0].startswith("/"):
        url = url.set(host=hosts[0] or None, port=int(ports[0]) if ports[0] else None)
    else:
        url = url.set(query={"host": ",".join(hosts), **({"port": ",".join(ports)} if any(ports) else {}), **url.query})
    host_list, port = url.query.get("host"), url.query.get("port")
    if isinstance(host_list, str) and isinstance(port, str) and "," not in port:  # One port applies to every host.
        url = url.update_query_dict({"port": ",".join([port] * len(host_list.split(",")))})
    url.get_dialect()().create_connect_args(url)  # Validates the hosts and ports in the query.
    return url


def _parse_address(address: str) -> tuple[str, str]:
    """Return the host and the port of `address`, either of which can be empty."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise ValueError
    return unquote(match["ipv6_host"] or match["host"]), match["port"] or ""
