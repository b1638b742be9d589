"""The linked ids of the customers in one batch of quote requests."""

from collections.abc import Sequence

from tldp_pricing.markets.locked_market import LockedMarket
from tldp_pricing.quotes.request_identity import compute_request_key
from tldp_pricing.schemas import Ask
from tldp_pricing.store import customer_links, quotes
from tldp_pricing.store.quotes import QuoteRow
from tldp_pricing.training.loaded_policy import LoadedPolicy

_MAX_RECENT_IDS = 10
"""A request searches the open quotes of at most this many of the customer's ids."""


class LinkedCustomers:
    """Resolves the customer ids of `requests`, with one query."""

    def __init__(self, market: LockedMarket, requests: Sequence[Ask]) -> None:
        customer_ids = {request.customer_id for request in requests if request.customer_id}
        self._market = market
        self._groups = customer_links.read_link_groups(market.connection, customer_ids)
        self._linked_requests = [request for request in requests if request.customer_id in self._groups]

    def get_canonical_id(self, customer_id: str | None) -> str | None:
        """Return the id that represents the customer, which is `customer_id` itself if it has no link."""
        group = self._groups.get(customer_id or "")
        return group[0].canonical_id if group else customer_id

    def get_assigned_id(self, customer_id: str | None, window_seconds: float) -> str | None:
        """Return the id whose arm the customer is in: the canonical id, except until a linked id's quote expires.

        Customers sign in once they have accepted a price. Changing their arm at that moment would move buyers
        between the arms, and bias the lift.
        """
        recent_ids = self._list_recent_ids(customer_id or "", window_seconds)
        return recent_ids[-1] if recent_ids else self.get_canonical_id(customer_id)

    def is_same_customer(self, customer_id: str | None, other_id: str | None) -> bool:
        """Return True if the ids are equal or linked."""
        return self.get_canonical_id(customer_id) == self.get_canonical_id(other_id)

    def find_open_quotes(self, model: LoadedPolicy, request_keys: dict[int, int]) -> dict[int | None, list[QuoteRow]]:
        """Return the open quotes by request key, including those that a linked id received before its link.

        `request_keys` maps the `id` of each request to its key. That of a linked customer is replaced by the key
        under the canonical id.
        """
        canonical_keys: dict[int | None, int] = {}
        for request in self._linked_requests:
            original_request = model.restore_original_names(request)
            canonical_id = self.get_canonical_id(request.customer_id)
            recent_ids = set(self._list_recent_ids(request.customer_id or "", model.market.window))
            canonical_key, *superseded_keys = (
                compute_request_key(original_request.model_copy(update={"customer_id": customer_id}))
                for customer_id in (canonical_id, *recent_ids - {canonical_id})
            )
            request_keys[id(request)] = canonical_key
            canonical_keys |= dict.fromkeys(superseded_keys, canonical_key)
        keys = {*request_keys.values(), *filter(None, canonical_keys)}
        open_quotes = quotes.find_open_quotes(self._market.connection, keys)
        for superseded_key, canonical_key in canonical_keys.items():
            if rows := open_quotes.pop(superseded_key, None):
                rows += open_quotes.get(canonical_key, [])
                open_quotes[canonical_key] = sorted(rows, key=lambda row: row.ordinal)
        return open_quotes

    def _list_recent_ids(self, customer_id: str, window_seconds: float) -> list[str]:
        """Return the customer's ids whose last quote before a link can still be open, latest last."""
        recent_links = sorted(
            (link.last_quoted_at, link.customer_id == link.canonical_id, link.customer_id)
            for link in self._groups.get(customer_id, ())
            if link.last_quoted_at is not None and link.last_quoted_at > self._market.now - window_seconds
        )
        return [linked_id for *_, linked_id in recent_links[-_MAX_RECENT_IDS:]]
