"""A separate process that measures the latency of quotes and pauses while a benchmark does something else."""

import http.client
import json
import multiprocessing
import time
from contextlib import contextmanager
from itertools import count

import numpy as np

from benchmarks import load_market

QUOTE_MARKET, PAUSE_MARKET = "quoted", "paused"
INTERVAL_SECONDS = 0.005
"""The delay between a response and the next request. Every longer stall therefore delays a request."""
QUOTES_PER_PAUSE = 25


def send_requests(port, pipe):
    """Send requests on one connection until `pipe` has data, and then send back the seconds that each took."""
    connection, rng = http.client.HTTPConnection("127.0.0.1", port), np.random.default_rng(0)
    latencies = {"quote": [], "pause": []}

    def measure_request(kind, path, body=None):
        started_at = time.perf_counter()
        connection.request("POST", path, body)
        response = connection.getresponse()
        content = response.read()
        assert response.status == 200, content
        latencies[kind].append(time.perf_counter() - started_at)

    for index in count():
        measure_request("quote", "/quote", json.dumps(load_market.sample_request(rng, QUOTE_MARKET)).encode())
        if index % QUOTES_PER_PAUSE == 0:
            measure_request("pause", f"/markets/{PAUSE_MARKET}/{'resume' if index % 2 else 'pause'}")
        if pipe.poll(INTERVAL_SECONDS):
            pipe.send(latencies)
            return


@contextmanager
def probe_latencies(port):
    """Yield a dict that has the lists `quote` and `pause`, in seconds, once the block has ended."""
    pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=send_requests, args=(port, child_pipe), daemon=True)
    process.start()
    child_pipe.close()
    latencies = {}
    yield latencies
    pipe.send(None)
    latencies |= pipe.recv()
    process.join()
