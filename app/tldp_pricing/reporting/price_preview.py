"""The price that a market would quote to a new customer now, without storing a quote."""

from typing import Literal, NamedTuple

from tldp_pricing.amounts import add_tax
from tldp_pricing.markets.state import read_market_state
from tldp_pricing.quotes.constraints import find_nearest_index, resolve_cost
from tldp_pricing.reporting.alarms import get_serving_mode
from tldp_pricing.reporting.curve import compute_curve
from tldp_pricing.reporting.inventory import list_inventory
from tldp_pricing.schemas import Curve, CurveAsk
from tldp_pricing.store import items
from tldp_pricing.store.database import Store
from tldp_pricing.training.loaded_policy import LoadedPolicy
from tldp_pricing.training.offers import build_offers

PriceBasis = Literal["paused", "shadow", "safeguard", "sold_out", "sampled", "untrained", "inventory", "optimum"]


class PricePreview(NamedTuple):
    """`price` is None if it is not determined. `curve` is None unless a trained demand model supports it."""

    basis: PriceBasis
    price: float | None
    curve: Curve | None
    warnings: list[str]


def preview_price(store: Store, model: LoadedPolicy, request: CurveAsk) -> PricePreview:
    """Return the price for `request` in the treatment arm. Raises `TldpError` as `compute_curve` does."""
    market, curve = model.market, compute_curve(store, model, request)
    with store.begin_read() as connection:
        now, (_, state) = store.get_time(connection), read_market_state(connection, model.market_id)
        item = items.read_items(connection, model.market_id, [request.item_id or ""]).get(request.item_id or "")
    list_price = request.list_price or (item.known_list_price if item else None)
    entries = list_inventory(store, model.market_id, 1, item_ids=[request.item_id or ""]).inventory
    is_trained = state.training_totals.quote_count > 0 or any(source.row_count for source in model.sources)
    basis: PriceBasis
    price, mode = list_price or market.baseline_price, get_serving_mode(market, state)
    gross_cost = add_tax(resolve_cost(market, request.cost), market.tax_rate)
    index_range = market.price.find_index_range(curve.prices[0], curve.prices[-1])
    if entries and entries[0].state == "sold_out":
        basis, price = "sold_out", None
    elif mode in ("paused", "shadow"):
        basis = "paused" if mode == "paused" else "shadow"
    elif mode == "safeguard" and price is not None:
        basis = "safeguard"
    elif mode == "safeguard" and (margin := state.feedback_monitor.safeguard_margin) is not None:
        basis, price = "safeguard", market.price.get_price(find_nearest_index(index_range, market, gross_cost + margin))
    elif market.policy != "guided":
        covariates, _ = model.encoder.encode_request(request.covariates)
        batch = model.create_batch(
            build_offers(market, [covariates], [request.item_id], [list_price], [now]),
            [gross_cost],
            [index_range],
            [state.quote_count],
            default_seed=state.seed,
        )
        basis, price = "sampled", market.price.get_price(int(model.select_prices(batch).price_index[0]))
    elif not is_trained:
        basis, price = "untrained", None
    else:
        basis, price = "inventory" if entries and entries[0].bid_price else "optimum", curve.best_price
    return PricePreview(basis, price, curve if is_trained and market.policy == "guided" else None, curve.warnings)
