"""The default store is in the config file's directory, whatever the working directory is."""

from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.harness import Server, wait_until
from tldp_pricing.cli.database import resolve_database_url
from tldp_pricing.errors import TldpError

CONFIG = """
[markets.shop]
price = { min = 10, max = 40 }
baseline_price = 20
window = "30d"
"""


def test_restart_in_another_directory_keeps_the_store_and_applies_a_shorter_window(tmp_path):
    config_directory = tmp_path / "50% off?"
    with Server(config_directory, CONFIG) as server:
        assert f"new, empty store at {config_directory / 'tldp.db'}" in server.log
        server.request_quote("shop")
        server.post_json("/markets/shop/pause")
    server.write_config(CONFIG.replace("30d", "1s"))
    with Server(tmp_path / "other", "", config_directory / "tldp.toml") as server:
        assert "empty store" not in server.log
        assert server.get_market("shop")["paused"]
        wait_until(lambda: server.get_counts("shop")["expired"] == 1)
    assert not (tmp_path / "other" / "tldp.db").exists()


@pytest.mark.parametrize("has_default_store", [False, True])
def test_different_store_in_working_directory_is_refused(tmp_path, monkeypatch, has_default_store):
    monkeypatch.chdir(tmp_path)
    Path("etc").mkdir()
    Path("tldp.db").touch()
    if has_default_store:
        Path("etc/tldp.db").touch()
    with pytest.raises(TldpError, match=f"--database sqlite:///{tmp_path}/tldp.db or .*{tmp_path}/etc/tldp.db"):
        resolve_database_url(None, Path("etc/tldp.toml"))
    assert resolve_database_url("sqlite:///tldp.db", Path("etc/tldp.toml")) == "sqlite:///tldp.db"


@pytest.mark.parametrize("config_path", ["tldp.toml", "./other.toml", "link/tldp.toml"])
def test_store_in_working_directory_is_the_default_for_a_config_beside_it(tmp_path, monkeypatch, config_path):
    monkeypatch.chdir(tmp_path)
    Path("tldp.db").touch()
    Path("link").symlink_to(tmp_path)
    assert sa.make_url(resolve_database_url(None, Path(config_path))).database == str(tmp_path / "tldp.db")
