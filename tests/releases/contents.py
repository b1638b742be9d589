"""The contents of a store as the API reports them, and their comparison with those that a release recorded."""

MARKET_KEYS = ("counts", "sales", "revenue", "profit", "paused")


def read_contents(server):
    """Return the totals and quotes of each market. The model is omitted, because a later release may rebuild it."""
    return {
        market["name"]: {
            **{key: market[key] for key in MARKET_KEYS},
            "customers": market["lift"] and [market["lift"]["customers"], market["lift"]["holdout_customers"]],
            "alarms": [alarm["kind"] for alarm in market["alarms"]],
            "quotes": server.get_json(f"/markets/{market['name']}/quotes", limit=1000)["quotes"],
        }
        for market in server.get_json("/markets")["markets"]
    }


def select_expected_fields(expected, actual):
    """Return `actual` without the fields that were added after `expected` was recorded."""
    if isinstance(expected, dict):
        return {key: select_expected_fields(value, actual[key]) for key, value in expected.items()}
    if isinstance(expected, list):
        return [select_expected_fields(*pair) for pair in zip(expected, actual, strict=True)]
    return actual
