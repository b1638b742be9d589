from math import nan

import polars as pl
from numpy.testing import assert_array_equal

from tldp_pricing.config import Covariate
from tldp_pricing.datasets import (
    ColumnRoles,
    ColumnSample,
    ParsedTable,
    RowSelection,
    SkippedRows,
    encode_covariates,
    read_observations,
    resolve_covariate,
)


def test_in_memory_frame_is_encoded_without_file_or_config():
    frame = pl.DataFrame(
        {
            "price": [10.0, None, 30.0, 40.0],
            "sold": [True, False, False, True],
            "income": ["1,000", "9,000", "2,000.0", None],
            "plan": pl.Series(["pro", "free", "Basic", "pro"], dtype=pl.Categorical),
            "tags": [[1], [2], [3], [4]],
        }
    )
    table = ParsedTable.from_frame(frame)
    assert table.column_names == ["price", "sold", "income", "plan"]

    rows = RowSelection(table)
    observations = read_observations(rows, ColumnRoles(price="price", measure="sold", outcome="sold"), "purchase")
    covariates = {
        name: resolve_covariate(Covariate(optional=True), [ColumnSample(table, name, rows.kept_indices)])
        for name in ("income", "plan")
    }
    matrix = encode_covariates(rows, covariates)

    assert rows.skips == [SkippedRows("price is blank", 1, (2,))]
    assert (covariates["income"].bounds, covariates["plan"].levels) == ((1000, 2000), ("Basic", "pro"))
    assert_array_equal(matrix[rows.keep_mask], [[0, 1], [1, 0], [nan, 1]])
    assert_array_equal(observations.select_rows(rows.keep_mask).outcome, [1, 0, 1])
