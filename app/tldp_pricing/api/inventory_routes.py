"""The inventory routes, which the checkout's key may call."""

from typing import Annotated

from fastapi import APIRouter, Query

from tldp_pricing import schemas
from tldp_pricing.api.routes import ServiceDependency
from tldp_pricing.reporting.inventory import list_inventory, read_inventory_history

router = APIRouter(prefix="/markets/{name}/inventory", tags=["checkout"])


@router.post("")
def set_inventory(name: str, body: schemas.InventoryCounts, service: ServiceDependency) -> schemas.InventoryPage:
    """Replace the units on hand of the listed items, and return their entries. An invalid entry rejects them all."""
    market_id = service.set_inventory(name, body.inventory)
    item_ids = [count.item_id or "" for count in body.inventory]
    return list_inventory(service.store, market_id, len(item_ids), item_ids=item_ids)


@router.get("")
def get_inventory(
    name: str,
    service: ServiceDependency,
    *,
    limit: Annotated[int, Query(ge=1, le=schemas.MAX_BATCH_SIZE)] = schemas.MAX_BATCH_SIZE,
    after: Annotated[schemas.ItemCursor | None, Query(description="The `next` cursor of the previous page")] = None,
    item_id: Annotated[schemas.Id | None, Query(description="Return only this item's entry")] = None,
) -> schemas.InventoryPage:
    """Return a page of the market's inventory entries, ordered by `item_id`."""
    market_id = service.markets.get_market(name).id
    return list_inventory(service.store, market_id, limit, after=after, item_ids=[item_id] if item_id else None)


@router.get("/history")
def get_inventory_history(
    name: str, service: ServiceDependency, item_id: schemas.Id | None = None
) -> schemas.InventoryHistory:
    """Return the units on hand of one entry over time. The history is empty if there is no such entry."""
    return read_inventory_history(service.store, service.markets.get_market(name).id, item_id)
