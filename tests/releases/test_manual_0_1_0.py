"""The commands and programs in the manual of release 0.1.0 still run. They are read from the git history."""

import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest

from tests.harness import Server, run_cli
from tests.test_docs import DOCUMENTED_URL, PROJECT_ROOT, parse_code_blocks, run_shell_script

RELEASE_COMMIT = "99e2689"


def read_released_file(path):
    command = f"git show {RELEASE_COMMIT}:{path}"
    result = subprocess.run(command, shell=True, cwd=PROJECT_ROOT, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"`{command}` failed: {result.stderr}")
    return result.stdout


def run_command(line, directory):
    """Run one shell command and return its output. A `tldp` command uses `run_cli`, which starts faster."""
    if not line.startswith("tldp "):
        return run_shell_script(line, directory)
    command, _, output_name = line.partition(" > ")
    result = run_cli(directory, *shlex.split(command)[1:])
    assert result.returncode == 0, result.stderr
    if output_name:
        (directory / output_name).write_text(result.stdout)
    return result.stdout + result.stderr


def set_defaults(config, assignments):
    """Return `config` with each line of `assignments` under `[defaults]`, in place of that table's line for its key."""
    defaults, separator, markets = config.partition("\n[markets.")
    for line in assignments.splitlines():
        defaults = re.sub(rf"^{line.split()[0]} = .*\n", "", defaults, flags=re.M)
    return re.sub(r"^\[defaults\].*\n", f"[defaults]\n{assignments}", defaults, flags=re.M) + separator + markets


def test_tutorial_commands_run(tmp_path):
    (tmp_path / "examples").mkdir()
    # The history and the traffic are smaller than in the manual.
    program = read_released_file("examples/tutorial.py").replace("* 2000", "* 300")
    (tmp_path / "examples" / "tutorial.py").write_text(program)
    tutorial = read_released_file("docs/tutorial.md").replace("shoppers 2000", "shoppers 100")
    config_path, server, output = tmp_path / "tldp.toml", None, ""
    with ExitStack() as stack:
        for language, code in parse_code_blocks(tutorial):
            if language == "toml":
                config_path.write_text(set_defaults(config_path.read_text(), code))
                assert not server or server.reload_config(config_path.read_text()) == "the config was reloaded"
            elif code == "tldp serve\n":
                server = stack.enter_context(Server(tmp_path, config_path.read_text()))
            else:
                for line in code.replace(DOCUMENTED_URL, server.url if server else "").splitlines():
                    output += run_command(line, tmp_path)
        assert server.get_counts("south")["settled"] == 300
        assert server.get_market("south")["lift"]["holdout_customers"] > 0
    assert "200 shoppers saw prices from 20.0 to 20.0" in output
    assert '"paused":true' in output
    assert (tmp_path / "replay.html").exists()
    assert len((tmp_path / "south.csv").read_text().splitlines()) == 301


def test_client_examples_run(tmp_path):
    programs = [code for _, code in parse_code_blocks(read_released_file("docs/client.md"))]
    programs.append(read_released_file("examples/checkout.py"))
    with Server(tmp_path, read_released_file("examples/checkout.toml")) as server:
        (tmp_path / "examples.py").write_text("\n".join(programs).replace(DOCUMENTED_URL, server.url))
        assert "; 0 got the fallback price" in run_shell_script("python examples.py", tmp_path)
        counts = server.get_counts("shop")
    assert (counts["quotes"], counts["settled"]) == (1 + 3 + 200, 1 + 200)
