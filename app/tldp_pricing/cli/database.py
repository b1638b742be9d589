"""The `--database` option, and the location of the default store."""

from pathlib import Path
from typing import Annotated

import typer

from tldp_pricing.errors import TldpError

DEFAULT_CONFIG_PATH = Path("tldp.toml")
_STORE_FILE_NAME = "tldp.db"

StoreOption = Annotated[
    str | None,
    typer.Option(
        envvar="TLDP_DATABASE_URL",
        metavar="URL",
        help="sqlite:///FILE or postgresql://USER@HOST/NAME. The default is tldp.db in the config file's directory.",
    ),
]
ConfigOption = Annotated[Path, typer.Option(help="The served config file, which locates the default store.")]


def resolve_database_url(database_url: str | None, config_path: Path) -> str:
    """Return `database_url`, or if it is None, the URL of the default store in the directory of `config_path`.

    Raises `TldpError` if the working directory contains a different store, which release 0.1.0 would have opened.
    """
    if database_url is not None:
        return database_url
    store_path = config_path.parent.resolve() / _STORE_FILE_NAME
    local_path = Path(_STORE_FILE_NAME).absolute()
    if local_path.exists() and not (store_path.exists() and store_path.samefile(local_path)):
        raise TldpError(
            f"the working directory contains the store {local_path}, but the default store is {store_path}, beside "
            f"the config file. Select one with --database {_build_sqlite_url(local_path)} or "
            f"--database {_build_sqlite_url(store_path)}."
        )
    return _build_sqlite_url(store_path)


def _build_sqlite_url(path: Path) -> str:
    import sqlalchemy as sa

    return sa.URL.create("sqlite", database=str(path)).render_as_string()
