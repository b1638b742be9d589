"""Heuristics that classify a column by the English words in its name."""

import math
import re

from tldp_pricing.config.text import normalize_text

_ENTITY_WORDS = (
    "store|shop|branch|outlet|site|region|district|zone|area|country|market|product|sku|category|segment|channel"
)
_RECORD_WORDS = "customer|client|user|order|quote|invoice|account|session|row"
_KEY_WORDS = "id|code|no|nr|num|number|key"
_ITEM_WORDS = "item|product|prod|article|artikel|produkt|produit|producto|produto|prodotto|art[ií]culo|stock ?code"
_BARCODE_WORDS = "sku|upc|ean|gtin|asin|isbn|plu|barcode"
_DESCRIPTION_WORDS = "name|title|desc|description|label|bezeichnung"
_TIME_WORDS = "date|time|timestamp|datetime|ts|day|week|month|period|datum|fecha|data|jour|zeit|zeitpunkt"
_MAX_CYCLIC_VALUES = {"day": 31, "week": 53, "month": 12, "quarter": 4, "year": 0, "period": 0, "time": 24}
"""The largest value of each time unit as a position in a cycle, such as the week of the year; 0 if it has no cycle."""
_LAGGED_PATTERN = r"\b(last|prev\w*|prior|past|lag\w*|avg|average|mean|forecast|expected|lifetime)\b"
_REFERENCE_PRICE_WORDS = (
    "list|regular|base|standard|original|reference|catalog|catalogue|msrp|rrp|rival|competitor|comp|market|"
    "min|minimum|floor|cost|old|yesterday"
)
_LATER_PRICE_WORDS = "final|actual|realised|realized|negotiated|agreed|closing|charged|billed|invoiced|booked|next"
LOCATION_PROXY_TRAIT = "a proxy for race or origin"
_PROTECTED_TRAIT_PATTERNS = {
    "age": r"\b(dob|birth\w*|born|senior|elderly|retired|pensioner|(over|under) [1-8]\d)\b"
    r"|^(ln|log|sqrt)age$|^age(sq|squared|group|band|cat)$"
    r"|^(?!.*\b(account|vehicle|car|building|property|product|device|listing|stock|days)\b).*\baged?\b",
    "sex or gender": r"\b(sex|gender|female|male|woman|women|pregnan\w+|sexual\w*|salutation)\b",
    "race or origin": r"\b(race|racial|ethnic\w*|hispanic|nationality|citizen\w*|immigra\w+|caste|language)\b",
    "religion or belief": r"\b(religio\w+|faith|politic\w+)\b",
    "health": r"\b(disab\w+|health|medical)\b",
    "family or veteran status": r"\b(marital|married|divorced|widow\w*|veteran)\b",
    LOCATION_PROXY_TRAIT: r"\b(zip|zipcode|postcode|post code|postal)\b",
}


def _normalize_name(name: str) -> str:
    """Return `name` as lowercase words: customerID, Customer-Id and customer_id all give "customer id"."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z0-9])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", normalize_text(spaced_name)))


def _matches_pattern(name: str, pattern: str) -> bool:
    return re.search(pattern, _normalize_name(name)) is not None


def is_category_code(name: str) -> bool:
    """Return True if `name` denotes a nominal code, such as a store number, whose numeric order has no meaning."""
    return _matches_pattern(name, rf"^({_ENTITY_WORDS})( ?({_KEY_WORDS}))?$|\b(code|zip|zipcode|postcode)$")


def is_identifier(name: str) -> bool:
    """Return True if `name` denotes the identifier of a row or a person."""
    return not is_category_code(name) and _matches_pattern(
        name,
        rf"\b(id|uuid|guid)$|^({_RECORD_WORDS}) ?({_KEY_WORDS}|name)$|^(e ?mail|phone|(first |last |full |sur)?name)$",
    )


def is_time_index(name: str, max_value: float) -> bool:
    """Return True if `name` denotes a date, or a time unit whose `max_value` is too large for a cyclic position."""
    max_cyclic_value = _MAX_CYCLIC_VALUES.get(re.sub(rf" ({_KEY_WORDS})$", "", _normalize_name(name)))
    return _matches_pattern(name, r"\b(date|timestamp|datetime|at|created|updated)$|^date\b") or (
        max_cyclic_value is not None and max_value > max_cyclic_value
    )


def is_item(name: str) -> bool:
    """Return True if `name` denotes the id or the description of a product."""
    suffix = f"( ?({_KEY_WORDS}|nummer|ref|{_DESCRIPTION_WORDS}|{_BARCODE_WORDS}))?"
    return _matches_pattern(name, rf"^(({_KEY_WORDS}|menu) )?({_ITEM_WORDS}|({_BARCODE_WORDS})( ?1[34])?){suffix}$")


def is_description(name: str) -> bool:
    """Return True if `name` denotes a display name rather than an id."""
    return _matches_pattern(name, rf"({_DESCRIPTION_WORDS})$")


def is_key(name: str) -> bool:
    """Return True if `name` denotes a code or an id of any entity."""
    return _matches_pattern(name, rf"\b({_KEY_WORDS})$")


def is_other_entity(name: str) -> bool:
    """Return True if `name` denotes something other than an item by which prices can differ, such as a region."""
    pattern = rf"\b({_ENTITY_WORDS}|{_RECORD_WORDS}|{_TIME_WORDS}|city|state|brand|price|cost|tier|risk|grade)\b"
    return bool(
        _matches_pattern(name, pattern) or is_currency(name) or is_experiment_arm(name) or find_protected_trait(name)
    )


def is_list_price(name: str) -> bool:
    """Return True if `name` denotes the regular price of the row's item."""
    return _matches_pattern(name, r"^(list|listen|regular|base|full|catalog(ue)?) ?(price|preis)$")


def rank_offer_time(name: str) -> int:
    """Return 2 if `name` denotes the time of the offer, 1 if it denotes any time, and 0 otherwise."""
    event = "offer|quote|order|sale|transaction|visit|create|business|stay"
    if _matches_pattern(name, rf"^(({event})\w* )?(({_TIME_WORDS}|at|on) ?)+(start\w*|end\w*|utc|key|id)?$"):
        return 2
    return int(_matches_pattern(name, rf"\b({_TIME_WORDS}|at|created)\b"))


def is_unrelated_time(name: str) -> bool:
    """Return True if `name` denotes a time in the life of a customer, a product or a record, and not of the offer."""
    return _matches_pattern(
        name,
        r"\b(dob|born|since|first|last|due|paid|sign ?up)\b|birth|\b(join|regist|expir|ship|deliver|cancel|refund|"
        r"return|updat|modif|export|launch|releas|renew|payment|member|account|hire|signed)",
    )


def is_sales_amount(name: str) -> bool:
    """Return True if `name` denotes the row's own revenue or profit, and not a lagged or forecast value."""
    has_sales_word = _matches_pattern(name, r"\b(revenue|profit|sales|turnover|paid|takings)\b")
    return has_sales_word and not _matches_pattern(name, _LAGGED_PATTERN)


def is_currency(name: str) -> bool:
    """Return True if `name` denotes the currency of the row's amounts."""
    has_currency_word = _matches_pattern(
        name, r"\b(currency(code)?|ccy|w(ä|ae)hrung|waluta|devise|moneda|moeda|valuta)\b"
    )
    return _matches_pattern(name, r"^curr?$") or (
        has_currency_word and not _matches_pattern(name, r"\b(is|has|rate|price|cost|amount|preferred|home|card)\b")
    )


def is_money_amount(name: str) -> bool:
    """Return True if `name` denotes an amount of money, and not a count or a ratio."""
    has_money_word = _matches_pattern(
        name, r"\b(price|cost|msrp|rrp|basket|cart|amount|spend|spent|revenue|income|salary|fee|budget|order value)\b"
    )
    return has_money_word and not _matches_pattern(
        name, r"\b(ratio|index|pct|percent|share|rank|count|size|items|quantity|log|ln|days|id|tier|level)\b"
    )


def is_price_adjustment(name: str) -> bool:
    """Return True if `name` denotes a discount or a margin."""
    return _matches_pattern(name, r"\b(discount|markdown|markup|margin)\b")


def is_reference_price(name: str) -> bool:
    """Return True if `name` denotes a price that exists before the offer, such as a list, rival or previous price."""
    return _matches_pattern(name, rf"\b({_REFERENCE_PRICE_WORDS})s?\b|{_LAGGED_PATTERN}")


def is_later_price(name: str) -> bool:
    """Return True if `name` denotes a price that is set after the offer."""
    return _matches_pattern(name, rf"\b({_LATER_PRICE_WORDS})\b") and not is_reference_price(name)


def is_experiment_arm(name: str) -> bool:
    """Return True if `name` denotes a group of an experiment."""
    return _matches_pattern(name, r"\b(arm|variant|treat\w*|control|cell|condition|experiment|test|ab)\b|^group$")


def is_price_band(name: str) -> bool:
    """Return True if `name` denotes an interval of the price."""
    has_band_word = _matches_pattern(name, r"\b(price|priced|cheap|expensive|discounted)\b")
    return has_band_word and not is_reference_price(name)


def contains_number(name: str, number: float) -> bool:
    """Return True if `name` contains `number`, as in "p15" or "offer_9_99"."""
    candidates = re.findall(r"\d+", name) + re.findall(r"\d+[._,]\d+", name)
    return any(math.isclose(float(re.sub("[_,]", ".", text)), number, rel_tol=1e-6) for text in candidates)


def is_measurement(name: str) -> bool:
    """Return True if `name` denotes a duration, a count or a score, and therefore not a serial number."""
    return _matches_pattern(name, r"\b((minute|hour|day|week|month|year)s?|age|tenure|count|score|rank|visits)\b")


def find_protected_trait(name: str, levels: tuple[str, ...] = ()) -> str | None:
    """Return the legally protected trait that a column's `name` or `levels` suggest, or None."""
    if {"male", "female"} <= {normalize_text(level) for level in levels}:
        return "sex or gender"
    return next(
        (trait for trait, pattern in _PROTECTED_TRAIT_PATTERNS.items() if _matches_pattern(name, pattern)), None
    )
