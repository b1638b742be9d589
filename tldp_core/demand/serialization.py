"""Nested named tuples of arrays as one structured array, because loading an archive has a fixed cost per array."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

TupleT = TypeVar("TupleT")


def _flatten_tuple(value: Any) -> list[NDArray[Any]]:
    if isinstance(value, tuple):
        return [leaf for field in value for leaf in _flatten_tuple(field)]
    return [np.asarray(value)]


def serialize_tuple(value: tuple[Any, ...]) -> NDArray[Any]:
    """Return the numeric leaves of the nested named tuple `value` as a structured scalar, in field order."""
    leaves = _flatten_tuple(value)
    record = np.zeros((), [(f"f{index}", leaf.dtype, leaf.shape) for index, leaf in enumerate(leaves)])
    for index, leaf in enumerate(leaves):
        record[f"f{index}"] = leaf
    return record


def deserialize_tuple(tuple_type: type[TupleT], record: NDArray[Any]) -> TupleT:
    """Invert `serialize_tuple`. Fields are matched by position, so `tuple_type` must have the same field order."""
    leaves = (record[name] for name in record.dtype.names or ())

    def build_value(annotation: Any) -> Any:
        if hasattr(annotation, "_fields"):
            return annotation(*map(build_value, annotation.__annotations__.values()))
        leaf = next(leaves)
        return leaf.copy() if leaf.ndim else annotation(leaf.item())

    value: TupleT = build_value(tuple_type)
    return value
