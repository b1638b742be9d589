// An example checkout for Node 18 or newer, without dependencies. It reads the API key from TLDP_API_KEY.
//
//     tldp serve examples/checkout.toml
//     node examples/checkout.mjs [URL]

import { randomUUID } from "node:crypto";
import { realpathSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const PROBLEM_TYPE_PREFIX = "urn:tldp-pricing:problem:";
// A fallback price would hide these errors in your own request or key.
const CALLER_PROBLEM_NAMES = ["unauthorized", "forbidden", "market-not-found", "invalid-request", "no-allowed-price"];

export function createPricingClient(url, { timeoutMs = 10_000, fallbackAfterMs = 1000 } = {}) {
  const apiKey = process.env.TLDP_API_KEY;
  const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };

  // Repeats an identical request, which is idempotent, until `timeLimitMs` has passed.
  // If the service rejects it, the error has a `problemName`, and a retry would fail too.
  async function postJson(path, body, timeLimitMs, expectedField) {
    const deadline = performance.now() + timeLimitMs;
    const signal = AbortSignal.timeout(timeLimitMs);
    const options = { method: "POST", headers, body: JSON.stringify(body), redirect: "error", signal };
    for (let backoffMs = 50; ; backoffMs *= 2) {
      let response, result, cause;
      try {
        response = await fetch(url + path, options);
        result = await response.json();
        if (response.ok && expectedField in result) return result;
      } catch (error) {
        cause = error;
      }
      // A response with any other `type` comes from a proxy, and counts as an outage.
      if (String(result?.type).startsWith(PROBLEM_TYPE_PREFIX) && response.status < 500 && response.status !== 408) {
        throw Object.assign(new Error(result.detail), { problemName: result.type.slice(PROBLEM_TYPE_PREFIX.length) });
      }
      const retryAfterMs = 1000 * Number(response?.headers.get("retry-after")) || 0;
      const delayMs = retryAfterMs + backoffMs * (0.5 + Math.random() / 2);
      if (performance.now() + delayMs >= deadline) {
        throw new Error(`POST ${path} failed: ${response ? `HTTP ${response.status}` : cause.message}`, { cause });
      }
      await sleep(delayMs);
    }
  }

  return {
    // Returns `price` and `quoteId`, which is null for the fallback price. Store both with the order.
    async getQuote(request, fallbackPrice) {
      // The id makes retries idempotent. With `shown: false`, a quote whose response is lost becomes void,
      // instead of counting as a declined offer.
      const body = { ...request, quote_id: randomUUID(), shown: false };
      try {
        const quote = await postJson("/quote", body, fallbackAfterMs, "price");
        return { price: quote.price, quoteId: quote.quote_id };
      } catch (error) {
        if (CALLER_PROBLEM_NAMES.includes(error.problemName)) throw error;
        console.warn(`using the fallback price: ${error.message}`);
        return { price: fallbackPrice, quoteId: null };
      }
    },

    // Call this when the price is displayed. It never throws, so the page need not wait for it.
    async markShown({ quoteId }) {
      if (quoteId === null) return;
      await postJson("/quotes/shown", { quote_ids: [quoteId] }, timeoutMs, "shown").catch((error) =>
        console.warn(`quote ${quoteId} was not marked as shown: ${error.message}`),
      );
    },

    // An unreported sale counts as no sale, so call this from a job that is retried until it succeeds.
    async reportSale({ quoteId }, revenue) {
      if (quoteId === null) return "skipped";
      return (await postJson("/feedback", { quote_id: quoteId, revenue }, timeoutMs, "status")).status;
    },
  };
}

if (process.argv[1] && import.meta.url === pathToFileURL(realpathSync(process.argv[1])).href) {
  const pricing = createPricingClient(process.argv[2] ?? "http://127.0.0.1:8000");
  const quote = await pricing.getQuote({ market: "shop", covariates: { basket: 42 } }, 24.99);
  await pricing.markShown(quote);
  console.log(JSON.stringify({ ...quote, status: await pricing.reportSale(quote, quote.price) }));
}
