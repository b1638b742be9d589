"""A pricing service that learns a new market from the history of related ones."""

from typing import TYPE_CHECKING

__all__ = ["DemandModel"]

if TYPE_CHECKING:
    from tldp_pricing.demand_model import DemandModel
else:
    # The import is lazy so that `tldp_pricing.client` loads neither numpy, numba nor polars.
    def __getattr__(name: str) -> object:
        if name != "DemandModel":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tldp_pricing.demand_model import DemandModel

        return DemandModel

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
