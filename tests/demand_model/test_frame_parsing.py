import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from tldp_pricing.demand_model import DemandModel
from tldp_pricing.demand_model.errors import InvalidInputError


def test_prediction_uses_decimal_mark_of_training_data(tmp_path):
    rng = np.random.default_rng(0)
    prices = rng.choice([980.5, 1234, 1500], 300)
    labels = pl.Series(prices).replace_strict({980.5: "980,50", 1234.0: "1.234", 1500.0: "1.500"})
    frame = pl.DataFrame({"price": labels, "sold": rng.random(300) < 1.5 - prices / 1100})
    DemandModel(sold="sold").fit(frame).save(tmp_path / "model")
    model = DemandModel.load(tmp_path / "model")
    assert_array_equal(*(model.predict(pl.DataFrame({"price": [price]})) for price in ("1.234", 1234)))
    with pytest.raises(InvalidInputError, match=r"row 0: '1\.234' in column 'price' is ambiguous"):
        model.predict(pl.DataFrame({"price": ["1.234", "2.5"]}))


def test_order_list_requires_row_type():
    frame = pl.DataFrame({"price": [10, 12, 14] * 20, "units": [1, 2, 2, 3] * 15})
    with pytest.raises(InvalidInputError, match=r"list of orders.*row_type"):
        DemandModel(units="units").fit(frame)
    assert DemandModel(units="units", row_type="period").fit(frame).outcome_type_ == "units"
