"""The stored data for fuzzing, and the rewriting of generated requests so that they refer to it."""

# The examples in the OpenAPI document use the markets `cape` and `plans`, and the quote `order-17`.
CONFIG = """
[defaults]
seed = 1
labels = ["sex", "age"]
covariates.itcscore = { min = 0, max = 900, optional = true }
covariates.risk = { levels = ["LOW", "HIGH"], optional = true }

[markets.cape]
price = { min = 10, max = 40 }
baseline_price = 20
holdout = 0.3
hold = "1d"
max_change = 0.1
tax_rate = 0.2

[markets.plans]
price = { min = 0.7, max = 1.3, relative_to = "list_price", ending = 0.99 }
timezone = "Europe/Berlin"

[markets.units]
price = { min = 10, max = 40 }
outcome = "units"
silence = "no_sale"

[markets.revenue]
price = { min = 10, max = 40 }
policy = "tldp"
outcome = "revenue"
silence = "void"
"""
MARKET_NAMES = ["cape", "plans", "units", "revenue"]
ITEM_IDS = ["basic", "pro", "show-12"]
QUOTE_IDS = [f"order-{index}" for index in range(24)]
CUSTOMER_IDS = [f"c-{1030 + index}" for index in range(24)]
STORED_NAMES = {
    "market": MARKET_NAMES,
    "name": MARKET_NAMES,
    "item_id": ITEM_IDS,
    "quote_id": QUOTE_IDS,
    "quote_ids": QUOTE_IDS,
    "customer_id": CUSTOMER_IDS,
    "previous_id": CUSTOMER_IDS,
    "kind": ["revenue_mismatch"],
    "group_by": ["risk", "itcscore", "risk", "sex", "item_id", "week"],
}
TIMES = ["0001-01-01", "1971-01-01", "2027-03-01", "2027-03-28T02:30:00", "2028-01-01", "2199-12-31", "9999-12-31"]
ATTRIBUTE_VALUES = {
    "covariates": {"itcscore": [0, 610.5, -1e308, 2**63, None], "risk": ["LOW", "HIGH", "unknown", None]},
    "labels": {"sex": ["f", "", True], "age": [34, -1e15, None]},
}
REQUIRED_NAMES = {*STORED_NAMES, "batch_id", "revenue", "units", "expires_at", "items", "now"}
REPLACEMENT_PROBABILITY = 0.9


def populate_store(server):
    """Store settled and open quotes in every market, with items, inventory and an active alarm."""
    requests = [
        {
            "market": MARKET_NAMES[index % 4],
            "quote_id": quote_id,
            "customer_id": CUSTOMER_IDS[index],
            "item_id": ITEM_IDS[index % 3],
            "list_price": 20,
            "covariates": {"itcscore": 30 * index, "risk": ("LOW", "HIGH")[index // 12]},
            "labels": {"sex": "fm"[index // 4 % 2]},
        }
        for index, quote_id in enumerate(QUOTE_IDS)
    ]
    quotes = server.post_json("/quote/batch", quotes=requests)["quotes"]
    server.send_feedback(quotes[:12], lambda quote: quote["price"], wait=False)
    for name in ("cape", "plans"):
        # A revenue far from the price raises `revenue_mismatch`.
        server.send_feedback(server.request_quotes(name, 60, item_id="basic"), 1, wait=False)
    for name in ("cape", "plans", "units"):
        count = {"item_id": "show-12", "units": 5, "expires_at": "2027-06-01T00:00:00Z"}
        server.post_json(f"/markets/{name}/inventory", inventory=[count])


def _is_object(value):
    return isinstance(value, dict)


def rewrite_value(value, rng, name=None):
    """Return the generated `value` of the field `name`, with most ids, names and times replaced by valid ones.

    Otherwise nearly every request would be rejected for an unknown market, quote or covariate.
    """
    if isinstance(value, list):
        items = [rewrite_value(item, rng, name) for item in value]
        if name in ("items", "inventory") and rng.random() < REPLACEMENT_PROBABILITY:
            # These lists must not repeat an item.
            return [
                item | {"item_id": item_id} for item, item_id in zip(filter(_is_object, items), ITEM_IDS, strict=False)
            ]
        return items
    if isinstance(value, dict) and name not in ATTRIBUTE_VALUES:
        # A single contradictory field rejects a request, so most objects lose some of their optional fields.
        keep_probability = rng.choice([0.2, 0.5, 1]) if len(value) > 2 else 1
        fields = {
            key: rewrite_value(field, rng, key)
            for key, field in value.items()
            if key in REQUIRED_NAMES or rng.random() < keep_probability
        }
        if "market" in fields and isinstance(fields.get("quote_id"), str) and rng.random() < REPLACEMENT_PROBABILITY:
            fields["quote_id"] = f"{value['quote_id'][:150]}{rng.random()}"  # A new quote needs an unused id.
        return fields
    if rng.random() > REPLACEMENT_PROBABILITY:
        return value
    if isinstance(value, dict):
        return {key: rng.choice(values) for key, values in ATTRIBUTE_VALUES[name].items()}
    if isinstance(value, str) and name in STORED_NAMES:
        return rng.choice(STORED_NAMES[name])
    if isinstance(value, str) and name in ("since", "until", "effective_at", "expires_at"):
        return rng.choice([*TIMES, value])
    return value
