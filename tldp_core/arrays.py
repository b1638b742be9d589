"""Type aliases for numpy arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
KeyArray = NDArray[np.uint64]
NamedArrays = Mapping[str, NDArray[Any]]
"""Arrays by name, which `numpy.savez` writes without pickle."""
