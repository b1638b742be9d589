from math import nan

import pytest
from numpy.testing import assert_array_equal

from tldp_pricing.config import Covariate, CovariateEncoder
from tldp_pricing.errors import TldpError

ENCODER = CovariateEncoder(
    {
        "score": Covariate(min=100, max=300),
        "plan": Covariate(levels=["Basic", "Café", 7]),
        "member": Covariate(type="boolean", optional=True),
    }
)
VALID_VALUES = {"score": 150, "plan": "Basic"}


@pytest.mark.parametrize(
    ("overrides", "expected_row", "warning_covariate"),
    [
        ({}, [0.25, 0, nan], None),
        ({"member": None}, [0.25, 0, nan], None),
        ({"member": True, "plan": " CAFE\u0301 "}, [0.25, 1, 1], None),
        ({"member": "No", "plan": 7.0, "score": "200"}, [0.5, 2, 0], None),
        ({"member": 1, "plan": "7"}, [0.25, 2, 1], None),
        ({"score": 1e300}, [1, 0, nan], "score"),
        ({"score": -5}, [0, 0, nan], "score"),
        ({"plan": "gold"}, [0.25, nan, nan], "plan"),
        ({"member": "perhaps"}, [0.25, 0, nan], "member"),
    ],
)
def test_encoder_returns_expected_row_and_warnings(overrides, expected_row, warning_covariate):
    row, warnings = ENCODER.encode_request(VALID_VALUES | overrides)
    assert_array_equal(row, expected_row)
    assert [warning_covariate in warning for warning in warnings] == ([True] if warning_covariate else [])
    assert_array_equal(ENCODER.encode_stored(VALID_VALUES | overrides), expected_row)


@pytest.mark.parametrize("score", [None, nan, float("inf"), 10**400, "NaN", "high", True, [1], {}])
def test_invalid_number_raises_in_request_and_is_nan_in_stored_quote(score):
    with pytest.raises(TldpError, match="score"):
        ENCODER.encode_request(VALID_VALUES | {"score": score})
    assert_array_equal(ENCODER.encode_stored(VALID_VALUES | {"score": score, "dropped": 1}), [nan, 0, nan])


def test_unknown_covariate_error_suggests_closest_name():
    with pytest.raises(TldpError, match=r"'scroe'.*did you mean 'score'"):
        ENCODER.encode_request({"scroe": 150, "plan": "Basic"})
