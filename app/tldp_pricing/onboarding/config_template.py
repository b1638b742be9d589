"""Renders a `ConfigDraft` as commented TOML. Text from the user's file is always quoted or inside a comment."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median_low

import numpy as np

from tldp_pricing.config.fields import CONTROL_CHARACTERS
from tldp_pricing.config.toml_format import format_toml_key, format_toml_string
from tldp_pricing.onboarding.config_draft import ConfigDraft, MarketDraft

_COMMENT_WIDTH = 110
_MAX_INTEGER_LITERAL = 1e15
"""A float below this magnitude that has no fractional part is written as an integer."""
_OUTCOME_COMMENTS = {
    "purchase": "each offer is accepted or declined",
    "units": "each offer sells a quantity",
    "revenue": "the service maximises the revenue that you report",
}
_DEFAULT_OUTCOME_COMMENTS = {
    "no_sale": 'a quote with no feedback counts as no sale; "void" would exclude it from training',
    "void": 'a quote with no feedback is excluded from training, so report zeros too; "no_sale" would count it as 0',
}
_DETECTION_EFFECTS = {
    "timestamp": "the model estimates the effects of hour, weekday, season and trend",
    "item_id": "each item is priced relative to its list price, and a quote must name its item_id",
    "list_price": "the price range is relative to this column",
}
_WINDOW_WARNING = (
    "SET THE WINDOW: the time after a quote during which its sale can be reported. Use minutes for a checkout, and "
    "days for a mailed offer or a weekly price. If it is too short, the model trains on a late sale as no sale until "
    "its feedback arrives."
)
_TAX_WARNING = (
    "DO THE PRICES INCLUDE TAX? If they include VAT or a sales tax, set tax_rate. Otherwise the tax counts as profit, "
    "and the service selects prices that are too low. The cost always excludes tax."
)
_SINGLE_PRICE_WARNING = (
    "SET THE PRICE RANGE: the file has only one price per item, so the range around it is arbitrary."
)
_NO_COST_WARNING = "NO COST WAS GIVEN, so the service maximises revenue, not profit, and MAY SELL AT A LOSS. "
_SET_COST_HINT = 'Set cost, or cost = "request" to send one with each quote, or run init again with --cost.'
_REPORT_PROFIT_HINT = "Report profit instead of revenue, or run init again with --cost."


def list_detections(draft: ConfigDraft) -> list[str]:
    """Return a message about each column that was assigned a role automatically."""
    messages = []
    for key, (name, alternatives) in draft.detected_columns.items():
        flag = "--" + key.replace("_", "-")
        candidates = f", such as {' or '.join(map(format_toml_string, alternatives))}" if alternatives else ""
        messages.append(
            f"Detected {key} = {format_toml_string(name)}: {_DETECTION_EFFECTS[key]}. "
            f"Pass {flag} COL to select another column{candidates}, or {flag}= for none."
        )
    return messages


def list_warnings(draft: ConfigDraft) -> list[str]:
    """Return the settings of `draft` that the user must review, for the config's header and for stderr."""
    warnings = []
    if not draft.observations.cost.any():
        warnings.append(_NO_COST_WARNING + (_REPORT_PROFIT_HINT if draft.outcome_type == "revenue" else _SET_COST_HINT))
    warnings += [_WINDOW_WARNING, _TAX_WARNING]
    if len(draft.currencies) > 1:
        warnings.append(
            f"SEVERAL CURRENCIES: column {format_toml_string(draft.currency_column or '')} has {len(draft.currencies)} "
            "currencies, so each has its own markets, which do not share rows. To share rows, copy a source to another "
            "market, rename it, remove its own key, and set its price_scale to the number of market currency units per "
            'source unit. Check that each covariate that is an amount of money has type = "money".'
        )
    list_prices = draft.observations.list_price
    if np.ptp(draft.observations.price / (1 if list_prices is None else list_prices)) == 0:
        warnings.append(_SINGLE_PRICE_WARNING)
    protected_columns = [
        f"{format_toml_string(assessment.name)} ({assessment.protected_trait})"
        for assessment in draft.assessments
        if assessment.protected_trait
    ]
    if protected_columns:
        warnings.append(
            f"POSSIBLE PROTECTED TRAITS: {', '.join(protected_columns)}. Pricing on these may be unlawful, "
            "so they are commented out or omitted. Other columns may be proxies for them."
        )
    return warnings


def render_config(draft: ConfigDraft) -> str:
    """Return `draft` as the text of a `tldp.toml` that can be served unchanged."""
    lines = [*_render_header(draft), *_render_defaults(draft), *_render_covariates(draft), *_render_markets(draft)]
    return "\n".join(lines) + "\n"


def _render_comment(text: str) -> list[str]:
    printable_text = CONTROL_CHARACTERS.sub(" ", text)
    lines = textwrap.wrap(printable_text, _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _format_toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_format_assignment(key, item) for key, item in value.items()) + " }"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_format_toml_value, value)) + "]"
    if isinstance(value, str | Path):
        return format_toml_string(value.as_posix() if isinstance(value, Path) else value)
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_INTEGER_LITERAL:
        return str(int(value))
    return json.dumps(value)


def _format_assignment(key: str, value: object) -> str:
    return f"{format_toml_key(key)} = {_format_toml_value(value)}"


def _render_header(draft: ConfigDraft) -> Iterator[str]:
    file_name = format_toml_string(draft.source.path.name)
    yield from _render_comment(f"Generated by `tldp init` from {len(draft.observations):,} rows of {file_name}.")
    for skip in draft.skips:
        yield from _render_comment(f"Skipped: {skip}.")
    for warning in (*list_detections(draft), *list_warnings(draft)):
        yield "#"
        yield from _render_comment(warning)
    request_body = shlex.quote(json.dumps(_build_example_request(draft)))
    yield "#"
    yield "# Save this as tldp.toml, run `tldp check` and `tldp serve`, and request a quote:"
    yield f"#   curl localhost:8000/quote -H 'content-type: application/json' -d {request_body}"


def _build_example_request(draft: ConfigDraft) -> dict[str, object]:
    market = draft.markets[0]
    covariates = {
        assessment.name: assessment.example_value for assessment in draft.assessments if not assessment.exclusion_reason
    }
    request: dict[str, object] = {"market": market.name, "covariates": covariates}
    if (list_prices := draft.observations.list_price) is not None:
        request |= {"item_id": draft.example_item_id} if draft.example_item_id else {}
        request["list_price"] = float(list_prices[0])
        if market.cost == "request":
            request["cost"] = min(float(draft.observations.cost[0]), float(list_prices[0]))
    elif market.cost == "request":
        request["cost"] = min(float(np.median(draft.observations.cost)), market.price.highest_price)
    return request


def _render_price_and_cost(draft: ConfigDraft, market: MarketDraft) -> Iterator[str]:
    price_table = market.price.model_dump(exclude_none=True)
    comment = "the range of the file's prices, excluding outliers"
    if market.price.relative_to:
        comment = "multiples of the list price" if draft.source.list_price else "multiples of each item's median price"
    yield f"{_format_assignment('price', price_table)}  # {comment}"
    if draft.outcome_type != "revenue":
        comment = "the cost varies, so each request must include it" if market.cost == "request" else "per unit"
        yield f"{_format_assignment('cost', market.cost)}  # {comment}"


def _render_baseline_price(markets: Sequence[MarketDraft]) -> Iterator[str]:
    if prices := [market.baseline_price for market in markets if market.baseline_price is not None]:
        yield f"# {_format_assignment('baseline_price', median_low(prices))}  # your current price"


def _has_single_price_tier(draft: ConfigDraft) -> bool:
    return all(market.price is draft.markets[0].price for market in draft.markets)


def _render_defaults(draft: ConfigDraft) -> Iterator[str]:
    yield "\n[defaults]  # these apply to every market that does not override them"
    yield f'outcome = "{draft.outcome_type}"  # {_OUTCOME_COMMENTS[draft.outcome_type]}'
    if _has_single_price_tier(draft):
        yield from _render_price_and_cost(draft, draft.markets[0])
        yield from _render_baseline_price(draft.markets)
    yield "# tax_rate = 0.2  # SET THIS if prices include tax: 0.2 means 20%; a market or a source can have its own"
    if draft.source.timestamp:
        yield '# timezone = "Europe/Berlin"  # SET THIS to the zone of your days and of the file\'s times; default UTC'
    yield 'window = "30m"  # SET THIS: s, m, h or d'
    yield f'silence = "{draft.default_outcome}"  # {_DEFAULT_OUTCOME_COMMENTS[draft.default_outcome]}'
    yield '# mode = "shadow"  # quote the baseline price to every customer while the model trains'
    yield "# holdout = 0.1  # quote the baseline price to this fraction of customers, to measure the lift"
    if draft.source.item_id:
        yield '# holdout_unit = "item"  # hold out items instead of customers, but only if the items do not compete'
    yield "# stop_loss = 0.1  # the default: with a holdout, pause once the whole interval of the lift is below -10%"


def _render_covariates(draft: ConfigDraft) -> Iterator[str]:
    yield "\n[defaults.covariates]  # sent with each quote request; keep only values that are known at quote time"
    for assessment in sorted(draft.assessments, key=lambda assessment: assessment.exclusion_reason is not None):
        if assessment.exclusion_reason:
            yield from _render_comment(
                f"Excluded {format_toml_string(assessment.name)}: {assessment.exclusion_reason}."
            )
        if assessment.covariate:
            declaration = _format_assignment(assessment.name, assessment.covariate.model_dump(exclude_defaults=True))
            yield f"#   {declaration}" if assessment.exclusion_reason else declaration


def _render_markets(draft: ConfigDraft) -> Iterator[str]:
    has_single_tier = _has_single_price_tier(draft)
    if not has_single_tier and len(draft.currencies) <= 1:
        yield "\n# Prices differ widely, so each market has its own range and pools only similarly priced markets."
    for market in draft.markets:
        yield f"\n[markets.{format_toml_key(market.name)}]"
        if market.currency:
            yield _format_assignment("currency", market.currency)
        if not has_single_tier:
            yield from _render_price_and_cost(draft, market)
            yield from _render_baseline_price([market])
        for comment in market.comments:
            yield from _render_comment(comment)
        for source in market.sources:
            yield f"\n[[markets.{format_toml_key(market.name)}.sources]]"
            for key, value in source.model_dump(exclude_defaults=True).items():
                if isinstance(value, dict):
                    value = {column: values[0] if len(values) == 1 else values for column, values in value.items()}
                yield _format_assignment(key, value[0] if key == "item_id" and len(value) == 1 else value)
