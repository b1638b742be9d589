"""examples/checkout.mjs, against a service that is healthy, slow, failing or down."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.client.conftest import API_KEY
from tests.conftest import require_program
from tests.harness import BASE_ENV, wait_until

EXAMPLE_PATH = Path(__file__).resolve().parents[2] / "examples" / "checkout.mjs"
FALLBACK_QUOTE = {"price": 5, "quoteId": None}
GATEWAY_PROBLEM = (404, {}, b'{"type": "about:blank", "status": 404, "detail": "no route"}')


def run_node(*arguments):
    command = [require_program(shutil.which("node"), "Node.js"), *arguments]
    env = BASE_ENV | {"TLDP_API_KEY": API_KEY}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def evaluate_calls(url, time_limit_ms, *calls):
    """Call the example's client once per item of `calls`, in order. Return each result, or the error's description."""
    options = json.dumps({"timeoutMs": time_limit_ms, "fallbackAfterMs": time_limit_ms})
    results = ", ".join(f"await pricing.{call}.catch((error) => error.problemName ?? error.message)" for call in calls)
    script = f"""
        import {{ createPricingClient }} from "{EXAMPLE_PATH.as_uri()}";
        const pricing = createPricingClient("{url}", {options});
        console.log(JSON.stringify([{results}]));"""
    return run_node("--input-type=module", "--eval", script)


def test_example_marks_quote_as_shown_and_reports_sale(proxy, server):
    output = run_node(EXAMPLE_PATH, proxy.url)
    assert (output["status"], server.get_json(f"/quotes/{output['quoteId']}")["revenue"]) == (
        "recorded",
        output["price"],
    )
    assert (proxy.requests[-2][0], proxy.responses[-2]) == ("/quotes/shown", {"shown": 1, "unknown": []})


def test_retries_store_one_quote_and_one_sale(proxy, server):
    sold_id = server.request_quote("shop")["quote_id"]
    proxy.pending_faults.extend(["drop", GATEWAY_PROBLEM, (200, {}, b"{}"), None, "drop", (503, {})])
    quote, status = evaluate_calls(
        proxy.url, 20_000, 'getQuote({market: "shop"}, 5)', f'reportSale({{quoteId: "{sold_id}"}}, 12)'
    )
    assert len(set(proxy.requests[:4])) == 1
    assert quote == {"price": proxy.responses[0]["price"], "quoteId": proxy.responses[0]["quote_id"]}
    assert (status, server.get_json(f"/quotes/{sold_id}")["revenue"]) == ("duplicate", 12)


def test_slow_response_returns_fallback_and_leaves_quote_unshown(proxy, server):
    proxy.pending_faults.append(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n")
    proxy.persistent_fault = "stall"
    assert evaluate_calls(proxy.url, 400, *['getQuote({market: "shop"}, 5)'] * 2) == [FALLBACK_QUOTE] * 2
    lost_id = wait_until(lambda: proxy.responses)[0]["quote_id"]
    assert not server.get_json(f"/quotes/{lost_id}")["shown"]


def test_outage_returns_fallback_and_fails_only_the_sale_report(unreachable_port):
    quote, shown_result, fallback_status, sale_error = evaluate_calls(
        f"http://127.0.0.1:{unreachable_port}",
        100,
        'getQuote({market: "shop"}, 5)',
        'markShown({quoteId: "order-17"})',
        "reportSale({quoteId: null}, 5)",
        'reportSale({quoteId: "order-17"}, 5)',
    )
    assert (quote, shown_result, fallback_status) == (FALLBACK_QUOTE, None, "skipped")
    assert sale_error.startswith("POST /feedback failed")


def test_final_responses_are_not_retried(proxy, server):
    server.post_json("/markets/paused/pause")
    proxy.pending_faults.append((503, {"Retry-After": "60"}))
    calls = [f'getQuote({{market: "{market}"}}, 5)' for market in ("shop", "paused", "shpo")]
    assert evaluate_calls(proxy.url, 20_000, *calls) == [FALLBACK_QUOTE, FALLBACK_QUOTE, "market-not-found"]
    assert len(proxy.requests) == 3
