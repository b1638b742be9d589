"""Validation of stored source metadata."""

import pytest
from pydantic import ValidationError

from tldp_pricing.training.sources import SourceMetadata

ORIGIN = {"market": "shop", "observation_count": 3, "revision": 0}
METADATA = {
    "name": "shop",
    "is_target_history": False,
    "digest": "00",
    "row_count": 3,
    "skips": [],
    "skipped_row_count": 0,
    "origin": ORIGIN,
}


def test_stored_keys_round_trip():
    assert SourceMetadata.model_validate(METADATA).model_dump() == METADATA


@pytest.mark.parametrize("changes", [{"unknown_key": 1}, {"origin": ORIGIN | {"unknown_key": 1}}])
def test_unknown_key_is_rejected(changes):
    with pytest.raises(ValidationError, match="unknown_key"):
        SourceMetadata.model_validate(METADATA | changes)
