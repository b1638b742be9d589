"""Run the example in docs/testing.md."""

import subprocess
import sys

from tests.harness import BASE_ENV, Server
from tests.test_docs import DOCUMENTED_URL, read_code_blocks


def test_example_program_passes_its_assertions(tmp_path):
    code_blocks = dict(read_code_blocks("docs/testing.md"))
    flags = code_blocks["sh"].removeprefix("tldp serve").split()
    with Server(tmp_path, code_blocks["toml"], *flags) as server:
        command = [sys.executable, "-c", code_blocks["python"].replace(DOCUMENTED_URL, server.url)]
        result = subprocess.run(command, env=BASE_ENV | {"NO_PROXY": "127.0.0.1"}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert server.get_json("/clock") == {"now": "2027-03-03T00:00:00Z"}
