import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess

import httpx
import pytest

from tests.harness import BASE_ENV, TLDP_COMMAND, read_complete_lines, run_cli, wait_until


@contextlib.contextmanager
def start_demo(directory):
    """Yield the process and its startup output. The environment sets a key and a database, which it must ignore."""
    (directory / "temporary").mkdir()
    user_env = {"TLDP_DATABASE_URL": f"sqlite:///{directory}/user.db", "TLDP_API_KEY": "user-key"}
    env, log_path = BASE_ENV | user_env | {"TMPDIR": str(directory / "temporary")}, directory / "log"
    command = [*TLDP_COMMAND, "demo", "--port", "0"]
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, cwd=directory, env=env, stdout=log_file, stderr=log_file, start_new_session=True
        )
    try:
        wait_until(lambda: process.poll() is not None or "Ctrl-C" in read_complete_lines(log_path), 300)
        assert process.poll() is None, log_path.read_text()
        yield process, log_path.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def create_http_client(output):
    return httpx.Client(base_url=re.search(r"Dashboard: (\S+)", output)[1], trust_env=False, timeout=60)


def get_markets_by_name(http):
    return {market["name"]: market for market in http.get("/markets").json()["markets"]}


def test_printed_requests_succeed_and_lift_is_positive_despite_expired_quote(tmp_path):
    with start_demo(tmp_path) as (_, output), create_http_client(output) as http:
        commands = [shlex.split(command) for command in re.findall(r"curl .*?}'", output.replace("\\\n", ""), re.S)]
        quote, receipt = (http.post(command[1], content=command[-1]).json() for command in commands)
        assert (quote["reason"], quote["warnings"], receipt["status"]) == ("policy", [], "recorded")
        request = json.loads(commands[0][-1]) | {"quote_id": "no-feedback", "customer_id": "other"}
        assert http.post("/quote", json=request).status_code == 200

        wait_until(lambda: get_markets_by_name(http)["with-history"]["lift"]["verdict"] == "gain", 120)
        markets = get_markets_by_name(http)
        assert markets["with-history"]["counts"]["expired"] == 1
        assert [source["rows"] for source in markets["with-history"]["sources"]] == [3000]
        assert markets["no-history"]["sources"] == []
        assert "with-history" in http.get("/").text

        arguments = shlex.split(re.search(r"tldp (quote .*)", output.replace("\\\n", ""))[1])
        prices = dict(line.split(",")[:2] for line in run_cli(tmp_path, *arguments).stdout.splitlines()[1:])
        assert len(prices) == 18
        assert float(prices["orchid-large"]) / 70 > float(prices["ivy-large"]) / 30
        assert markets["catalogue"]["counts"]["settled"] > 0


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_exits_with_code_zero_and_deletes_temporary_files(tmp_path, signal_name):
    with start_demo(tmp_path) as (process, output), create_http_client(output) as http:
        wait_until(lambda: get_markets_by_name(http)["no-history"]["counts"]["learned"] > 50)
        # A terminal sends SIGINT and SIGHUP to the process group, which includes the training worker.
        send_signal = os.kill if signal_name == "SIGTERM" else os.killpg
        send_signal(process.pid, getattr(signal, signal_name))
        assert process.wait(60) == 0
    # Output after SIGHUP is allowed, because the terminal is already closed.
    assert signal_name == "SIGHUP" or (tmp_path / "log").read_text() == output
    assert "empty store" not in output
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["log", "temporary"]


def test_port_in_use_error_includes_port_number(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run_cli(tmp_path, "demo", "--port", port)
    assert result.returncode == 1
    assert result.stderr.startswith(f"tldp: port {port} is in use")
