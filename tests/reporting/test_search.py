import pytest

from tldp_pricing.reporting.search import filter_names

NAMES = ["São-Paulo", "Martha's Vineyard", "Łódź", "sku_1", "東京", "+++"]


@pytest.mark.parametrize(
    ("search_text", "expected_name"),
    [
        ("sao paulo", "São-Paulo"),
        ("Sa\N{COMBINING TILDE}o\N{NO-BREAK SPACE}Paulo", "São-Paulo"),
        ("martha\N{RIGHT SINGLE QUOTATION MARK}s\N{NON-BREAKING HYPHEN}vine", "Martha's Vineyard"),
        ("LODZ", "Łódź"),
        ("SKU 1", "sku_1"),
        ("京", "東京"),
        ("++", "+++"),
    ],
)
def test_search_ignores_case_accents_and_punctuation(search_text, expected_name):
    assert filter_names(NAMES, search_text) == [expected_name]
