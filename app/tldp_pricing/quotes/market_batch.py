"""The quotes of one market in one transaction: reuse of open quotes, and batched calls to the policy."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic_core import to_json

from tldp_pricing.config.timezones import to_unix_time
from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.quotes.constraints import (
    BASELINE_REASONS,
    PriceConstraints,
    apply_last_price,
    apply_safeguard,
    find_nearest_index,
    is_price_allowed,
)
from tldp_pricing.quotes.control_variates import assign_control_variates
from tldp_pricing.quotes.guardrails.sales import find_probe_price
from tldp_pricing.quotes.inventory.quote_batch import InventoryQuoteBatch
from tldp_pricing.quotes.item_batch import ItemBatch
from tldp_pricing.quotes.labels import serialize_labels
from tldp_pricing.quotes.linked_customers import LinkedCustomers
from tldp_pricing.quotes.price_selection import ConstrainedQuote, assign_prices, create_pricing_batch
from tldp_pricing.quotes.request_identity import compute_request_key, format_member_id, serialize_request_options
from tldp_pricing.quotes.set_requests import follow_price
from tldp_pricing.schemas import Ask
from tldp_pricing.store import customers, quotes
from tldp_pricing.store.customers import LastPrice, LastPriceKey
from tldp_pricing.store.quotes import Alias, QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy

AliasedQuote = tuple[QuoteRow, Alias | None]
"""A quote, and the alias through which a request refers to it, if any."""
_POLICY_PRICE_REASONS = ("shadow", "holdout", "excluded")
"""A quote with one of these reasons has the baseline price, and records the policy's price in `policy_price`."""


class MarketQuoteBatch:
    """Collects one market's `new_rows` and `new_aliases`. Their prices are final only after `finalize_prices`."""

    def __init__(self, locked_market: LockedMarket, model: LoadedPolicy, requests: list[Ask]) -> None:
        """Prefetch the open quotes and last prices for `requests`, which must include every later `add_request`."""
        self.locked_market, self.model = locked_market, model
        self.new_rows: list[QuoteRow] = []
        self.new_aliases: list[Alias] = []
        self._unpriced_quotes: list[ConstrainedQuote] = []
        self._experiment_quotes: list[ConstrainedQuote] = []
        self._pending_by_customer: dict[LastPriceKey, ConstrainedQuote] = {}
        self._first_pending_ordinal = locked_market.state.quote_count
        self._model_version = model.version
        self._tracks_last_price = model.market.hold is not None or model.market.max_change is not None

        connection = locked_market.connection
        self._request_keys = {
            id(request): compute_request_key(model.restore_original_names(request))
            for request in requests
            if request.customer_id
        }
        self.links = LinkedCustomers(locked_market, requests) if locked_market.state.has_customer_links else None
        if self.links:
            self._open_quotes = self.links.find_open_quotes(model, self._request_keys)
        else:
            self._open_quotes = quotes.find_open_quotes(connection, set(self._request_keys.values()))
        keys = self._list_last_price_keys(requests) if self._tracks_last_price else set()
        self._last_prices = customers.read_last_prices(connection, locked_market.id, keys)
        item_ids = {request.item_id for request in requests if request.item_id}
        self.items = ItemBatch(locked_market, item_ids) if item_ids else None
        inventory_state = locked_market.state.inventory
        self._inventory = inventory_state and InventoryQuoteBatch(locked_market, inventory_state, model, requests)

    def add_request(self, request: Ask, constraints: PriceConstraints, quote_id: str) -> AliasedQuote:
        """Return the customer's reusable open quote under the alias `quote_id`, or else a new quote with that id."""
        market, state = self.model.market, self.locked_market.state
        if self._inventory and self._inventory.apply_sold_out(request, constraints):
            return self._create_row(request, constraints, quote_id, None), None
        request_key = self._request_keys.get(id(request))
        if price_key := self._get_last_price_key(request):
            if price_key in self._pending_by_customer:
                # This request can depend on the price of the customer's pending quote.
                self._select_pending_prices()
            request_constraints = constraints
            last_price = self._find_last_price(price_key, request) if self._last_prices else None
            if last_price and constraints.fixed_price is None:
                constraints = replace(constraints)
                apply_last_price(constraints, last_price, market, state, self.locked_market.now)
            # If the request's bounds override the last price, every price within them is valid for a page reload.
            reuse_constraints = request_constraints if constraints.overrides_last_price else constraints
            if row := self._find_reusable_quote(request, request_key, reuse_constraints):
                if last_price and last_price.price != row.price and not constraints.is_baseline:
                    self._pending_by_customer[price_key] = row, constraints
                return self._repeat_price(row, request, constraints, quote_id)
        if state.feedback_monitor.is_in_outage:
            apply_safeguard(constraints, request, market, state)
        row = self._create_row(request, constraints, quote_id, request_key)
        if price_key:
            self._pending_by_customer[price_key] = row, constraints
        if constraints.fixed_price is None or (
            constraints.reason in _POLICY_PRICE_REASONS and constraints.min_index <= constraints.max_index
        ):
            self._unpriced_quotes.append((row, constraints))
        return row, None

    def add_set(
        self, requests: Sequence[Ask], constraints: Sequence[PriceConstraints], set_id: str
    ) -> list[AliasedQuote]:
        """Return one quote per item of a choice set: either all from one reusable open set, or all new."""
        if any(self._get_last_price_key(request) in self._pending_by_customer for request in requests):
            self._select_pending_prices()  # Otherwise `add_request` would price a part of this set.
        open_rows = self._find_reusable_set(requests, constraints)
        results: list[AliasedQuote] = []
        first_ordinal, lowest_price = self.locked_market.state.quote_count, 0.0
        for index, (request, each) in enumerate(zip(requests, constraints, strict=True)):
            quote_id = format_member_id(set_id, index)
            if index in open_rows:
                results.append(self._repeat_price(open_rows[index], request, each, quote_id))
                continue
            self._open_quotes.pop(self._request_keys.get(id(request)), None)
            if each.min_price_ratio and each.fixed_price is None:
                # A hold or `max_change` may have raised the lowest price of an earlier item.
                follow_price(self.model.market, each, lowest_price)
            row, _ = self.add_request(request, each, quote_id)
            results.append((row, None))
            if row.reason != "sold_out":
                lowest_price = row.min_allowed_price or row.price
        if self.locked_market.state.quote_count == first_ordinal + len(requests):
            for index, (row, _) in enumerate(results):
                row.set_id, row.set_index, row.set_size = set_id, index, len(requests)
        return results

    def finalize_prices(self) -> None:
        """Price the remaining quotes, and save each customer's last price."""
        self._select_pending_prices()
        if self._experiment_quotes:
            assign_control_variates(self.model, self._experiment_quotes)
        customers.save_last_prices(self.locked_market.connection, self._last_prices.values())
        if self.items:
            self.items.save_items(self.new_rows)
        if self._inventory:
            self._inventory.record_quotes()

    def is_same_customer(self, customer_id: str | None, other_id: str | None) -> bool:
        """Return True if the ids are equal or linked. One of them must be from the batch's requests."""
        return self.links.is_same_customer(customer_id, other_id) if self.links else customer_id == other_id

    def _get_last_price_key(self, request: Ask) -> LastPriceKey | None:
        """Return the key under which `request` depends on earlier prices, or None if it is independent of them."""
        if request.customer_id or (request.item_id and self._tracks_last_price):
            customer_id = self.links.get_canonical_id(request.customer_id) if self.links else request.customer_id
            return customer_id or "", request.item_id or ""
        return None

    def _get_hold_key(self, price_key: LastPriceKey, effective_at: float | None) -> LastPriceKey:
        """Return the key of the hold for the Unix time `effective_at`. Each time has a separate hold."""
        if effective_at is None or self.model.market.hold is None:
            return price_key
        return customers.build_dated_key(price_key, effective_at)

    def _get_effective_time(self, request: Ask) -> float | None:
        return to_unix_time(request.effective_at, self.model.market.timezone) if request.effective_at else None

    def _list_last_price_keys(self, requests: Sequence[Ask]) -> set[LastPriceKey]:
        keys = set()
        for request in requests:
            if price_key := self._get_last_price_key(request):
                keys |= {price_key, self._get_hold_key(price_key, self._get_effective_time(request))}
        return keys

    def _find_last_price(self, price_key: LastPriceKey, request: Ask) -> LastPrice | None:
        """Return the last price for the `effective_at` of `request`, or else the item's, without its hold."""
        if last_price := self._last_prices.get(self._get_hold_key(price_key, self._get_effective_time(request))):
            return last_price
        undated_price = self._last_prices.get(price_key)
        return replace(undated_price, held_since=None) if undated_price else None

    def _find_reusable_set(
        self, requests: Sequence[Ask], constraints: Sequence[PriceConstraints]
    ) -> dict[int, QuoteRow]:
        """Return the quotes of one open set by index, for all `requests` that are in stock; otherwise none."""
        rows = {}
        for index, (request, each) in enumerate(zip(requests, constraints, strict=True)):
            if self._inventory and self._inventory.apply_sold_out(request, each):
                continue
            if (row := self._find_reusable_quote(request, self._request_keys.get(id(request)), each)) is None:
                return {}
            rows[index] = row
        return rows if len({row.set_id for row in rows.values()}) == 1 else {}

    def _find_reusable_quote(
        self, request: Ask, request_key: int | None, constraints: PriceConstraints
    ) -> QuoteRow | None:
        """Return an open quote whose price `request` must receive, preferably one with the same discount.

        The request key omits the tax rate and the discount. Only the newest quote with each discount is a candidate.
        """
        if not (open_rows := self._open_quotes.get(request_key)):
            return None
        rows_by_discount = {row.discount: row for row in open_rows if (row.tax_rate or 0.0) == constraints.tax_rate}
        discount = request.discount or None
        candidates = sorted(rows_by_discount.values(), key=lambda row: (row.discount != discount, -row.ordinal))
        return next((row for row in candidates if self._is_reusable(row, request, constraints)), None)

    def _is_reusable(self, row: QuoteRow, request: Ask, constraints: PriceConstraints) -> bool:
        """Return True if the open quote `row` is unexpired and its price is valid under `constraints`."""
        state = self.locked_market.state
        if not self.is_same_customer(row.customer_id, request.customer_id) or row.expires_at <= self.locked_market.now:
            return False
        if row.list_price != constraints.list_price:
            return False
        if row.market_id != self.locked_market.id or row.ordinal < state.min_hold_ordinal:
            return False
        if constraints.is_baseline:
            # The stop-loss pauses the market without withdrawing the prices that customers have already seen.
            return (state.is_stopped and row.reason != "paused") or (row.reason, row.price) == (
                constraints.reason,
                constraints.fixed_price,
            )
        market = self.model.market
        if row.min_allowed_price is None:  # The quote has a fixed price.
            if constraints.fixed_price is not None:
                return row.price == constraints.fixed_price
            min_price, max_price = map(market.price.get_price, constraints.index_range)
            return (
                row.reason == "safeguard"
                and state.feedback_monitor.is_in_outage
                and min_price <= row.price <= max_price
            )
        return row.cost == constraints.cost and is_price_allowed(constraints, market, row.price)

    def _repeat_price(self, row: QuoteRow, request: Ask, constraints: PriceConstraints, quote_id: str) -> AliasedQuote:
        """Return the reusable quote `row` under the alias `quote_id`, or a copy if it cannot be shared."""
        # The other arm may need a new quote in a new phase, so both arms get one.
        is_new_phase = (
            constraints.held_out is not None and row.ordinal < self.locked_market.state.experiment.start_ordinal
        )
        if is_new_phase or row.discount != (request.discount or None):
            return self._copy_quote(row, request, constraints, quote_id), None
        return row, self._reuse_quote(row, request, constraints, quote_id)

    def _reuse_quote(self, row: QuoteRow, request: Ask, constraints: PriceConstraints, quote_id: str) -> Alias:
        if request.shown and not row.shown:
            self.locked_market.update_quote(row, shown=True)
        alias = Alias(
            id=quote_id,
            quote_id=row.id,
            covariates=to_json(request.covariates).decode(),
            request_options=serialize_request_options(request),
            reason=row.reason if constraints.is_baseline and row.reason in BASELINE_REASONS else "held",
        )
        if request.quote_id:
            self.new_aliases.append(alias)
        return alias

    def _copy_quote(self, open_row: QuoteRow, request: Ask, constraints: PriceConstraints, quote_id: str) -> QuoteRow:
        """Return a new quote with the price and deadline of `open_row`, for another discount or phase."""
        row = self._create_row(request, constraints, quote_id, open_row.request_key)
        row.price, row.policy_price, row.expires_at = open_row.price, open_row.policy_price, open_row.expires_at
        row.min_allowed_price, row.max_allowed_price = open_row.min_allowed_price, open_row.max_allowed_price
        row.reason = open_row.reason if open_row.min_allowed_price is None else "held"
        if self.locked_market.state.feedback_monitor.is_in_outage:
            row.held_out = None
        return row

    def _create_row(
        self, request: Ask, constraints: PriceConstraints, quote_id: str, request_key: int | None
    ) -> QuoteRow:
        locked_market, market = self.locked_market, self.model.market
        uses_policy = constraints.fixed_price is None
        # The arguments are positional because this many keywords cost several microseconds per quote.
        row = QuoteRow(
            locked_market.id,
            locked_market.state.quote_count,
            quote_id,
            to_json(request.covariates).decode(),
            serialize_request_options(request),
            request.customer_id,
            request_key,
            constraints.cost,
            market.price.get_price(constraints.min_index) if uses_policy else None,
            market.price.get_price(constraints.max_index) if uses_policy else None,
            constraints.fixed_price or 0.0,
            constraints.reason,
            constraints.held_out,
            to_json(constraints.warnings).decode() if constraints.warnings else None,
            self._model_version,
            locked_market.now,
            locked_market.now + market.window,
            "expired" if market.silence == "no_sale" else "void",
            request.shown,
        )
        row.currency, row.unit_key = market.currency, constraints.unit_key
        row.tax_rate, row.discount = constraints.tax_rate or None, request.discount or None
        row.item_id, row.list_price = request.item_id, constraints.list_price
        if request.labels:
            row.labels = serialize_labels(request.labels, market)
        if request.effective_at:
            row.effective_at = to_unix_time(request.effective_at, market.timezone)
        locked_market.state.quote_count += 1
        self.new_rows.append(row)
        if self._inventory:
            self._inventory.add_quote(row, constraints)
        if constraints.held_out is not None:
            self._experiment_quotes.append((row, constraints))
        if request_key is not None:
            self._open_quotes.setdefault(request_key, []).append(row)
        return row

    def _select_pending_prices(self) -> None:
        """Price all unpriced quotes in one call to the policy, then update the customers' last prices."""
        if self._inventory:
            self._inventory.assign_bid_prices(self._unpriced_quotes)
        if entries := self._unpriced_quotes:
            ranges = [constraints.index_range for _, constraints in entries]
            batch = create_pricing_batch(self.model, entries, ranges, self.locked_market.state.seed)
            assign_prices(self.model, entries, batch)
        if self.locked_market.state.detectors.suspect_drop:
            self._apply_probe_prices()
        self._unpriced_quotes.clear()
        if self._tracks_last_price:
            self._mark_forced_prices()
            for price_key, (row, constraints) in self._pending_by_customer.items():
                if not constraints.is_forced:
                    self._update_last_price(price_key, row)
        self._pending_by_customer.clear()
        self._first_pending_ordinal = self.locked_market.state.quote_count

    def _apply_probe_prices(self) -> None:
        market, previous_row = self.model.market, None
        for row, constraints in self._unpriced_quotes:
            if (probe_price := find_probe_price(self.locked_market, row)) is not None:
                allowed = replace(constraints)
                if constraints.min_price_ratio and previous_row and previous_row.set_id == row.set_id:
                    follow_price(market, allowed, previous_row.price)
                row.price = market.price.get_price(find_nearest_index(allowed.index_range, market, probe_price))
            previous_row = row

    def _select_prices(self, entries: list[ConstrainedQuote], index_ranges: list[tuple[int, int]]) -> list[float]:
        """Return the policy's price for each of `entries`, which are in ordinal order, within its index range."""
        if not entries:
            return []
        batch = create_pricing_batch(self.model, entries, index_ranges, self.locked_market.state.seed)
        return list(map(self.model.market.price.get_price, self.model.select_prices(batch).price_index.tolist()))

    def _mark_forced_prices(self) -> None:
        """Set `is_forced` on each pending quote whose request excludes the policy's unbounded price."""
        new_entries: list[ConstrainedQuote] = []
        index_ranges = []
        for row, constraints in self._pending_by_customer.values():
            unbounded_range = constraints.unbounded_range
            is_bounded = unbounded_range != constraints.index_range
            if not unbounded_range or not is_bounded or (self._is_new(row) and row.reason != "policy"):
                continue
            if row.set_id:
                # An item of a set has no price of its own, so its price is forced if a request's bound is active.
                request_bounds = set(constraints.index_range) - set(unbounded_range)
                constraints.is_forced = row.price in map(self.model.market.price.get_price, request_bounds)
            elif self._is_new(row):
                new_entries.append((row, constraints))
                index_ranges.append(unbounded_range)
            else:
                # A separate call, because the cost of a call is proportional to its range of ordinals.
                (price,) = self._select_prices([(row, constraints)], [unbounded_range])
                constraints.is_forced = not is_price_allowed(constraints, self.model.market, price)
        for (_, constraints), price in zip(new_entries, self._select_prices(new_entries, index_ranges), strict=True):
            constraints.is_forced = not is_price_allowed(constraints, self.model.market, price)

    def _update_last_price(self, price_key: LastPriceKey, row: QuoteRow) -> None:
        hold_key, market, now = (
            self._get_hold_key(price_key, row.effective_at),
            self.model.market,
            self.locked_market.now,
        )
        if not self._is_new(row):
            # The customer sees this price again, so `max_change` is measured from it. It starts no new hold.
            if last_price := self._last_prices.get(hold_key):
                last_price.price = row.price
            return
        held_since = None  # A baseline price starts no hold.
        if row.reason == "held":
            held_since = self._last_prices[hold_key].held_since
        elif row.reason in ("policy", "safeguard"):
            held_since = now
        last_price = LastPrice(hold_key[0], row.market_id, row.price, row.ordinal, held_since, hold_key[1])
        self._last_prices[hold_key] = last_price
        if hold_key != price_key and market.max_change is not None:
            undated_price = self._last_prices.get(price_key)
            undated_since = undated_price.held_since if undated_price else None
            if undated_since is None or now - undated_since >= (market.hold or 0):
                self._last_prices[price_key] = replace(last_price, held_since=None, item_id=price_key[1])

    def _is_new(self, row: QuoteRow) -> bool:
        """Return True if `row` was created since the last call to the policy, and False if it is a reused quote."""
        return row.ordinal >= self._first_pending_ordinal
