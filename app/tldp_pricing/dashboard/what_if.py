"""The what-if form, which previews the price and the demand curve for values that the user enters."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from tldp_pricing import charts
from tldp_pricing.config import Market
from tldp_pricing.config.text import format_level
from tldp_pricing.dashboard.formatting import format_unit, get_level_names
from tldp_pricing.dashboard.market_view import Context, MarketView
from tldp_pricing.errors import TldpError, UnavailableError
from tldp_pricing.reporting.price_preview import PricePreview, preview_price
from tldp_pricing.schemas import Curve, CurveAsk, Record

MAX_SELECT_OPTIONS = 200
"""A covariate with more levels has a text input instead of a select element."""
_EXAMPLE_CANDIDATE_COUNT = 20
_DEMAND_LABELS = {"purchase": "Chance of a sale", "units": "Expected units", "revenue": "Expected revenue"}
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}([,\s]\d{3})+(\.\d+)?")


class FormField(NamedTuple):
    """A form control: a select element if it has `options`, otherwise a text input. `name` is its query parameter."""

    name: str
    label: str
    value: str
    hint: str = ""
    options: Sequence[str] = ()
    is_numeric: bool = False
    is_required: bool = False


class Prediction(NamedTuple):
    """The result of the form. If the input is invalid, `preview` is None and `messages` contains the error."""

    messages: Sequence[str]
    preview: PricePreview | None = None
    demand: float | None = None
    profit: float | None = None
    demand_label: str = ""
    curve_charts: Sequence[charts.Chart] = ()


def build_context(view: MarketView) -> Context:
    """Return the variables of what_if.html. The defaults are the inputs of the latest quote without a warning."""
    quotes = view.list_latest_quotes(_EXAMPLE_CANDIDATE_COUNT)
    example = min(quotes, key=lambda quote: (not quote.covariates, bool(quote.warnings)), default=None)
    fields = build_form_fields(view, view.query, example)
    return {"form_fields": fields, "has_example": example is not None, "prediction": predict_price(view, fields)}


def build_form_fields(view: MarketView, query: Mapping[str, str], example: Record | None) -> list[FormField]:
    """Return the covariate, item and cost fields, with values from `query` and defaults from the quote `example`."""
    market, encoder, fields = view.model.market, view.model.encoder, []
    values = encoder.resolve_aliases(example.covariates) if example else {}
    for (name, covariate), code in zip(market.covariates.items(), encoder.encode_stored(values), strict=True):
        levels = get_level_names(covariate)
        if not math.isnan(code):
            default = levels[int(code)] if levels else format_level(values[name])
        elif covariate.optional:
            default = ""
        else:
            default = levels[0] if levels else f"{sum(covariate.bounds) / 2:.12g}"
        value = query.get(f"x.{name}", default)
        hint = "" if levels else "{:,.12g} to {:,.12g}".format(*covariate.bounds)
        options = [*[""] * covariate.optional, *levels] if 0 < len(levels) <= MAX_SELECT_OPTIONS else []
        if options and value not in options:
            options.insert(0, value)
        fields.append(FormField(f"x.{name}", name, value, hint, options, not levels, not covariate.optional))
    if market.price.relative_to or view.status.item_count:
        fields.append(FormField("item_id", "Item", query.get("item_id", (example and example.item_id) or "")))
    if market.price.relative_to:
        default = f"{example.list_price:.15g}" if example and example.list_price and not example.item_id else ""
        value = query.get("list_price", default)
        fields.append(FormField("list_price", "List price", value, "blank for the item's own", is_numeric=True))
    if market.outcome != "revenue":
        value = query.get("cost", f"{example.cost if example else market.default_cost:.15g}")
        hint = "per unit, excluding tax" if market.tax_rate else "per unit"
        fields.append(FormField("cost", "Cost", value, hint, is_numeric=True, is_required=market.cost == "request"))
    return fields


def predict_price(view: MarketView, fields: Sequence[FormField]) -> Prediction:
    """Return the prediction for the values of `fields`. An invalid value gives a message, not an exception."""
    market = view.model.market
    try:
        values = {field.name: _parse_field(field) for field in fields}
        request = CurveAsk.model_validate(
            {name: values.get(name) for name in ("cost", "item_id", "list_price")}
            | {"covariates": {name: values[f"x.{name}"] for name in market.covariates}}
        )
        if market.price.relative_to and not (request.item_id or request.list_price):
            return Prediction(["Enter an item or a list price."])
        preview = preview_price(view.service.store, view.model, request)
    except ValidationError as error:
        label = next(field.label for field in fields if field.name == error.errors()[0]["loc"][0])
        return Prediction([f"{label} is outside the allowed range."])
    except UnavailableError:
        raise
    except TldpError as error:
        return Prediction([str(error).removeprefix("covariates.")])
    messages = [warning.removeprefix("covariates.") for warning in preview.warnings]
    if not (curve := preview.curve):
        return Prediction(messages, preview)
    demand = profit = None
    if preview.price is not None and curve.prices[0] <= preview.price <= curve.prices[-1]:
        demand, profit = (float(np.interp(preview.price, curve.prices, y)) for y in (curve.demand, curve.profit))
    return Prediction(messages, preview, demand, profit, _DEMAND_LABELS[market.outcome], _plot_curves(market, curve))


def _parse_field(field: FormField) -> str | float | None:
    """Return the value of `field`, or None if it is blank. Raises `TldpError` if it is invalid."""
    text = field.value.strip()
    if not text and field.is_required:
        raise TldpError(f"Enter a value for {field.label}.")
    if not text or not field.is_numeric:
        return text or None
    try:
        number = float(re.sub(r"[,\s]", "", text) if _GROUPED_NUMBER.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise TldpError(f"Enter a number for {field.label}, such as 1,250.50.")
    return number


def _plot_curves(market: Market, curve: Curve) -> list[charts.Chart]:
    def plot_curve(title: str, unit: str, scale: charts.Scale, *values: list[float]) -> charts.Chart:
        return charts.plot_lines(
            [charts.Series("", curve.prices, values[0], values[1], values[2])],
            title=title,
            x_label=format_unit("Price", market.currency),
            y_label=f"{unit}, with its 90% range",
            y_scale=scale,
            include_zero=True,
            height=170,
            annotations=[(curve.best_price, "Best price")],
        )

    unit = format_unit("Per quote", market.currency)
    profit_chart = plot_curve("Expected profit", unit, "linear", curve.profit, curve.profit_low, curve.profit_high)
    if market.outcome == "revenue":  # Demand equals profit for this outcome type.
        return [profit_chart]
    scale: charts.Scale = "percent" if market.outcome == "purchase" else "linear"
    demand = curve.demand, curve.demand_low, curve.demand_high
    return [plot_curve("Demand", _DEMAND_LABELS[market.outcome], scale, *demand), profit_chart]
