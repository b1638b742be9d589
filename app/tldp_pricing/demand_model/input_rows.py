"""The rows of a user's frame. An invalid row raises an error, where a file source would skip it."""

from collections.abc import Collection, Mapping
from typing import NoReturn

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from tldp_core.arrays import BoolArray, FloatArray
from tldp_pricing.datasets import ParsedTable, RowSelection
from tldp_pricing.datasets.decimal_marks import AmbiguousNumberError
from tldp_pricing.datasets.frames import LINE_COLUMN, RAGGED_COLUMN, find_scalar_columns
from tldp_pricing.datasets.number_reader import NumberFormat
from tldp_pricing.demand_model.errors import InvalidInputError, convert_errors
from tldp_pricing.demand_model.frame_conversion import Frame, convert_frame
from tldp_pricing.schemas import MAX_AMOUNT


class InputRows(RowSelection):
    """All rows of `frame`, which errors refer to as `name`. `required_names` limits the columns that are converted.

    `decimal_marks` has the decimal mark that each string column had in the training data.

    Attributes:
        non_scalar_names: The columns that `table` omits because of their type.
    """

    def __init__(
        self,
        frame: Frame,
        name: str = "frame",
        required_names: Collection[str] | None = None,
        decimal_marks: Mapping[str, str] | None = None,
    ) -> None:
        columns, self.row_count, self._index_labels = convert_frame(frame, name, required_names)
        self.name = name
        converted = pl.DataFrame({column.name: column for column in columns})
        scalar_indices = set(find_scalar_columns(converted.schema))
        self.non_scalar_names = [column.name for index, column in enumerate(columns) if index not in scalar_indices]
        number_format = NumberFormat(expected_marks=decimal_marks or {})
        super().__init__(
            ParsedTable.from_frame(converted, number_format) if scalar_indices else self._create_table_without_columns()
        )

    def parse_numbers(self, column_name: str) -> FloatArray:
        """Return `column_name` as numbers. Raises InvalidInputError if its decimal mark is ambiguous."""
        try:
            return self.table.parse_numbers(column_name)
        except AmbiguousNumberError as error:
            self.raise_row_error(error.row_index, f"{error.description}; convert the column to a numeric type")

    def read_numbers(self, column_name: str, missing_hint: str | None) -> FloatArray:
        self.parse_numbers(column_name)
        return super().read_numbers(column_name, missing_hint)

    def _create_table_without_columns(self) -> ParsedTable:
        metadata = {LINE_COLUMN: np.arange(1, self.row_count + 1), RAGGED_COLUMN: np.zeros(self.row_count, np.bool_)}
        return ParsedTable(pl.DataFrame(metadata))

    def format_row(self, row_index: int) -> str:
        """Return the frame's name, the 0-based `row_index`, and the pandas index label if it differs."""
        label = row_index if self._index_labels is None else self._index_labels[row_index]
        label = label.item() if isinstance(label, np.generic) else label
        suffix = "" if isinstance(label, int) and label == row_index else f" (index label {label!r})"
        return f"{self.name}, row {row_index}{suffix}"

    def raise_row_error(self, row_index: int, message: str) -> NoReturn:
        """Raise InvalidInputError with `message`, prefixed with the location of `row_index`."""
        raise InvalidInputError(f"{self.format_row(row_index)}: {message}") from None

    def skip_rows(self, mask: BoolArray, reason: str, hint: str) -> None:
        """Raise InvalidInputError, with `reason` and `hint`, for the first row in `mask`."""
        if mask.any():
            total = f" ({mask.sum():,} rows in total)" if mask.sum() > 1 else ""
            self.raise_row_error(int(mask.argmax()), f"{reason}{total}; {hint}")

    def require_columns(self, column_names: Collection[str]) -> None:
        """Raise InvalidInputError unless each of `column_names` matches exactly one scalar column."""
        for column_name in column_names:
            if column_name in self.non_scalar_names:
                raise InvalidInputError(
                    f"{self.name}: column {column_name!r} has an unsupported type; convert it to numbers or strings"
                )
            with convert_errors(self.name):
                self.table.get_column(column_name)

    def read_argument(self, argument_name: str, argument: str | ArrayLike, *, allows_negative: bool) -> FloatArray:
        """Return one finite number per row from `argument`, which is a number, a column name or an array."""
        if isinstance(argument, str):
            self.require_columns([argument])
            argument_name, values = argument, self.read_numbers(argument, "add the missing values")
        else:
            values = self._broadcast_argument(argument_name, argument)
        is_valid = (values >= (-MAX_AMOUNT if allows_negative else 0)) & (values <= MAX_AMOUNT)
        if not is_valid.all():
            expected = f"a number from {-MAX_AMOUNT if allows_negative else 0:g} to {MAX_AMOUNT:g}"
            self.skip_rows(~is_valid, f"{argument_name} is {values[is_valid.argmin()]:g}", f"it must be {expected}")
        return values

    def _broadcast_argument(self, argument_name: str, argument: ArrayLike) -> FloatArray:
        try:
            values = np.asarray(argument, np.float64)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"{argument_name} must be a number, a column name or an array: {error}") from None
        if values.shape not in ((), (self.row_count,)):
            raise InvalidInputError(
                f"{argument_name} has the shape {values.shape}, but {self.name} has {self.row_count:,} rows"
            )
        return np.full(self.row_count, values)
