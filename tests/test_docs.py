"""Run the commands in the tutorial and the README, and validate the manual's links and file references."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness import BASE_ENV, Server, run_cli
from tests.test_demo import create_http_client, start_demo
from tldp_pricing.config import parse_config
from tldp_pricing.evaluation.forecast import read_inputs
from tldp_pricing.store.read_only import open_read_only_store

PROJECT_ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    *(PROJECT_ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")),
    *sorted(PROJECT_ROOT.glob("docs/*.md")),
]
DOCUMENTED_URL = "http://127.0.0.1:8000"


def parse_code_blocks(markdown):
    """Return `(language, code)` for each fenced block with a language tag in `markdown`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", markdown, re.M | re.S)


def read_code_blocks(page_path):
    return parse_code_blocks((PROJECT_ROOT / page_path).read_text())


def run_shell_script(script, directory):
    """Run `script` in `directory` with this environment's executables on PATH, and return its standard output."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{BASE_ENV['PATH']}"
    env = BASE_ENV | {"PATH": search_path, "NO_PROXY": "127.0.0.1"}
    result = subprocess.run(["sh", "-ec", script], cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def replace_config_keys(config, assignments):
    """Return `config` with each line of `assignments` replacing the first line for its key."""
    for line in assignments.splitlines():
        key = line.partition(" ")[0]
        config, match_count = re.subn(rf"^{key} = .*", line, config, count=1, flags=re.M)
        assert match_count, f"the config has no line for key {key!r}"
    return config


def list_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture(scope="module")
def tutorial_run(tmp_path_factory):
    """The directory in which the tutorial's commands ran, and their concatenated output."""
    directory = tmp_path_factory.mktemp("tutorial")
    (directory / "examples").symlink_to(PROJECT_ROOT / "examples")
    config_path, server, output = directory / "tldp.toml", None, ""
    with ExitStack() as stack:
        for language, code in read_code_blocks("docs/tutorial.md"):
            if language == "toml" and server:
                config = replace_config_keys(config_path.read_text(), code)
                assert server.reload_config(config) == "the config was reloaded"
            elif language == "toml":
                config_path.write_text(code, encoding="utf-8")
            elif code == "tldp serve\n":
                server = stack.enter_context(Server(directory, config_path.read_text()))
            else:
                output += run_shell_script(code.replace(DOCUMENTED_URL, server.url if server else ""), directory) + "\n"
    return directory, output


def test_tutorial_commands_launch_market_with_gain_verdict(tutorial_run):
    directory, output = tutorial_run
    draft, config = (tomllib.loads((directory / name).read_text()) for name in ("draft.toml", "tldp.toml"))
    assert draft["defaults"]["covariates"] == config["markets"]["poland"]["covariates"]
    assert "Launch forecast for poland" in (directory / "forecast.html").read_text()
    assert "200 customers saw prices from 129.0 to 129.0" in output
    status, phases, report = (
        json.JSONDecoder().raw_decode(next(line for line in output.splitlines() if f'"{key}":' in line))[0]
        for key in ("counts", "phases", "groups")
    )
    assert (status["lift"]["verdict"], status["alarms"]) == ("gain", [])
    first_phase, second_phase = phases["phases"]
    assert (first_phase["lift"]["verdict"], second_phase["holdout"]) == ("gain", 0.05)
    assert sum(group["profit"] for group in report["groups"]) == pytest.approx(status["profit"])
    assert "Wrote 2,200 quotes" in output


def test_tutorial_market_is_forecast_source_for_another_currency(tutorial_run):
    directory, _ = tutorial_run
    config_text = """
        [markets.czechia]
        currency = "CZK"
        tax_rate = 0.23
        price = { min = 360, max = 1200 }
        covariates = { basket = { type = "money" }, plan = {} }
        sources = [{ market = "poland", price_scale = 6 }]"""
    config_path = directory / "tldp.toml"
    market = parse_config(config_path.read_text() + config_text, config_path).markets["czechia"]
    with open_read_only_store(f"sqlite:///{directory}/tldp.db", directory) as store:
        (source,) = read_inputs("czechia", market, store).sources
    assert (len(source.observations), source.observations.price[0]) == (2200, 6 * 129)


def test_readme_curl_commands_succeed_against_demo(tmp_path):
    (script,) = [code for _, code in read_code_blocks("README.md") if code.startswith("curl")]
    with start_demo(tmp_path) as (_, demo_output), create_http_client(demo_output) as http:
        responses = run_shell_script(script.replace(DOCUMENTED_URL, str(http.base_url).rstrip("/")), tmp_path)
    quote, receipt = json.loads("[" + responses.replace("}{", "},{") + "]")
    assert (quote["price"] > 0, quote["warnings"], receipt["status"]) == (True, [], "recorded")


def test_price_scale_example_converts_file_prices_into_market_range(tmp_path):
    (config,) = [code for _, code in read_code_blocks("docs/history.md") if "price_scale" in code]
    (tmp_path / "tldp.toml").write_text(config)
    # The file's prices (10 to 39) are all below the market's minimum of 40 unless they are multiplied by 4.
    rows = [f"{price},{int(price < 25)}\n" for price in range(10, 40)]
    (tmp_path / "germany.csv").write_text("price,bought\n" + "".join(rows))
    result = run_cli(tmp_path, "check", "--json")
    assert result.returncode == 0, result.stderr
    (market,) = json.loads(result.stdout)["markets"]
    assert [(source["rows"], source["skipped"]) for source in market["sources"]] == [(30, 0)]


@pytest.mark.parametrize("page_path", PAGES, ids=lambda page_path: page_path.name)
def test_relative_links_resolve_to_existing_files_and_anchors(page_path):
    for relative_path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists(), relative_path
        if anchor:
            assert anchor in list_anchors(target_path), relative_path


@pytest.mark.parametrize("page_path", PAGES, ids=lambda page_path: page_path.name)
def test_referenced_source_files_exist(page_path):
    search_roots = [PROJECT_ROOT, PROJECT_ROOT / "app" / "tldp_pricing"]
    for source_path in re.findall(r"[` ]((?:\w+/)+\w+\.(?:py|html))\b", page_path.read_text()):
        assert any((root / source_path).exists() for root in search_roots), source_path
