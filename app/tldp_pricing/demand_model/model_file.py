"""The file format of a saved model: an uncompressed .npz archive with a JSON header and no pickled object."""

import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import TypeAdapter

from tldp_core.demand.estimator import DemandEstimator
from tldp_core.demand.serialization import deserialize_tuple, serialize_tuple
from tldp_core.observations import Observations
from tldp_core.pricing.price_support import PriceSupport
from tldp_core.pricing.sale_value import SaleValueModel
from tldp_pricing.demand_model.errors import ModelFileError
from tldp_pricing.demand_model.fitted_state import FitMetadata, FittedState
from tldp_pricing.demand_model.items import ItemCatalog
from tldp_pricing.files import write_atomically

FORMAT_NAME = "tldp-demand-model"
FORMAT_VERSION = 1
"""Increment it for an incompatible change to a part of `FittedState`."""
_REFERENCE_PREFIX = "reference."
_METADATA_ADAPTER = TypeAdapter(FitMetadata)


def write_model(path: Path, parameters: Mapping[str, object], state: FittedState) -> None:
    """Replace the file at `path` atomically with the constructor `parameters` and `state`."""
    parts = {"support": state.support, "items": state.items, "sale_value": state.sale_value}
    arrays: dict[str, Any] = {
        **{key: serialize_tuple(part) for key, part in parts.items() if part},
        **{_REFERENCE_PREFIX + key: column for key, column in state.reference_rows.to_arrays().items()},
        **state.estimator.to_arrays(),
    }
    header = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "arrays": sorted(arrays),
        "parameters": parameters,
        "metadata": _METADATA_ADAPTER.dump_python(state.metadata, mode="json"),
    }
    arrays["header"] = np.frombuffer(json.dumps(header, default=_serialize_labels).encode(), np.uint8)
    with write_atomically(path, overwrite=True, is_private=False) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def _serialize_labels(labels: object) -> object:
    """Convert a column label, or a collection of labels such as a pandas Index, that `json` does not support."""
    return list(labels) if isinstance(labels, Iterable) else str(labels)


def read_model(path: Path) -> tuple[dict[str, Any], FittedState]:
    """Invert `write_model`. Raises OSError if `path` cannot be opened, and ModelFileError for invalid contents."""
    with path.open("rb") as file:
        try:
            return _read_archive(file)
        except ModelFileError as error:
            raise ModelFileError(f"{path}: {error}") from None
        except Exception as error:  # zipfile, numpy, json and pydantic raise unrelated types for damaged input.
            raise ModelFileError(f"{path}: the file is damaged, or is not a saved DemandModel") from error


def _read_archive(file: BinaryIO) -> tuple[dict[str, Any], FittedState]:
    with zipfile.ZipFile(file) as archive:
        # Without compression, the memory that loading needs is bounded by the size of the file.
        is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        if is_compressed or "header.npy" not in archive.namelist():
            raise ModelFileError("the archive is not a saved DemandModel")
        if damaged_entry := archive.testzip():
            raise ModelFileError(f"the file is damaged: {damaged_entry} has an incorrect checksum")
    file.seek(0)
    with np.load(file, allow_pickle=False) as arrays:
        header = json.loads(arrays["header"].tobytes())
        if header["format"] != FORMAT_NAME:
            raise ModelFileError("the archive is not a saved DemandModel")
        if header["version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"the format version is {header['version']}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade tldp-pricing"
            )
        if header["arrays"] != sorted(arrays.keys() - {"header"}):
            raise ModelFileError("the file is damaged: its arrays are not those that its header lists")
        metadata = _METADATA_ADAPTER.validate_python(header["metadata"])
        reference_keys = [key for key in arrays if key.startswith(_REFERENCE_PREFIX)]
        return header["parameters"], FittedState(
            metadata,
            DemandEstimator.from_arrays(metadata.spec, arrays),
            deserialize_tuple(PriceSupport, arrays["support"]),
            deserialize_tuple(ItemCatalog, arrays["items"]),
            Observations.from_arrays({key.removeprefix(_REFERENCE_PREFIX): arrays[key] for key in reference_keys}),
            deserialize_tuple(SaleValueModel, arrays["sale_value"]) if "sale_value" in arrays else None,
        )
