"""The options that `tldp quote` and `tldp feedback` share."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8000"

MarketOption = Annotated[str, typer.Option("--market", metavar="NAME", help="The market that prices the items.")]
BatchIdOption = Annotated[
    str, typer.Option("--batch-id", metavar="ID", help="Names the price list, such as 2027-W09. A rerun is safe.")
]
UrlOption = Annotated[str, typer.Option("--url", metavar="URL", help="The service. The key is read from TLDP_API_KEY.")]
KeyOption = Annotated[
    list[str] | None,
    typer.Option(
        "--key", metavar="COL", help="A column that distinguishes one item's prices, such as a store or date."
    ),
]
PriceScaleOption = Annotated[
    float | None, typer.Option("--price-scale", help="Market currency units per unit of the file's amounts.")
]
