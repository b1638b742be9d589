"""The CLI's commands, arguments, flags, defaults and machine-readable output stay backward compatible."""

import csv
import json
import re

import pytest

from tests.harness import run_cli
from tests.public_interface.pins import REQUIRED_INPUT, assert_backward_compatible, describe_json_keys
from tests.public_interface.scenario import DEFAULTS, write_history

JSON_COMMANDS = {
    "check": "check",
    "replay": "replay log.csv --randomised",
    "simulate": "simulate --policy tldp --rounds 10 --history 100 --seeds 2 --jobs 1 --keep runs",
    "reproduce_figures": "reproduce --figure 1 --rounds 100 --seeds 2 --jobs 1 --keep runs",
    "reproduce_table": "reproduce history.csv --market-column region --price price --sold sold --covariate visits "
    "--seeds 2 --jobs 1 --keep runs",
}


def capture_stdout(directory, *arguments):
    result = run_cli(directory, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def parse_help_section(help_text, title):
    """Return (declaration, description) for each entry of the section `title`, with wrapped lines joined."""
    section = help_text.partition(f"\n{title}:\n")[2].partition("\n\n")[0]
    entries = [re.split(r"\s{2,}", entry.strip(), maxsplit=1) for entry in re.split(r"\n(?=  \S)", section) if entry]
    return [(declaration, " ".join("".join(description).split())) for declaration, *description in entries]


def describe_parameter(label, description):
    """Yield the facts in the bracketed suffix of `description`: default, environment variable, requirement."""
    suffix = re.search(r"\[([^\[\]]*)\]$", description)
    for attribute in suffix[1].split("; ") if suffix else ():
        if attribute == "required":
            yield f"{label} {REQUIRED_INPUT}"
        elif attribute.startswith(("default: ", "env var: ")):
            yield f"{label} {attribute.replace(': ', '=', 1)}"


def describe_command(command, help_text):
    # A caller never types the name of a positional argument, so only its index is pinned.
    for index, (_, description) in enumerate(parse_help_section(help_text, "Arguments")):
        yield f"{command}: argument {index}"
        yield from describe_parameter(f"{command}: argument {index}", description)
    for declaration, description in parse_help_section(help_text, "Options"):
        tokens = declaration.replace(", ", " ").split()
        kind = "switch" if tokens[-1].startswith("-") else "VALUE"
        for flag in (token for token in tokens if token.startswith("-") and token != "--help"):
            yield f"{command}: {flag} {kind}"
            yield from describe_parameter(f"{command}: {flag}", description)


def test_commands_arguments_flags_and_defaults_are_compatible(tmp_path):
    root_help = capture_stdout(tmp_path, "--help")
    lines = list(describe_command("tldp", root_help))
    for command, _ in parse_help_section(root_help, "Commands"):
        lines += [f"tldp: {command}", *describe_command(command, capture_stdout(tmp_path, command, "--help"))]
    assert_backward_compatible("cli_parameters.txt", lines)


@pytest.mark.parametrize("name", JSON_COMMANDS)
def test_json_output_keys_are_compatible(tmp_path, name):
    write_history(tmp_path)
    write_history(tmp_path, "log.csv", seed=1)
    (tmp_path / "tldp.toml").write_text(DEFAULTS + '[markets.shop]\npolicy = "tldp"\n')
    output = json.loads(capture_stdout(tmp_path, *JSON_COMMANDS[name].split(), "--json"))
    assert_backward_compatible(f"json_{name}.txt", list(describe_json_keys(output, "$")))


def test_export_columns_are_compatible(server, tmp_path):
    capture_stdout(server.directory, "export", tmp_path / "quotes.csv", "--market", "shop")
    with (tmp_path / "quotes.csv").open(encoding="utf-8-sig", newline="") as stream:
        columns = next(csv.reader(stream))
    assert_backward_compatible("export_columns.txt", [f"export: {column}" for column in columns])
