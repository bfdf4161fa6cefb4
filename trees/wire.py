"""Frozen records as msgpack, with arrays as raw bytes: for messages and for the ledger."""

from dataclasses import dataclass, fields
from typing import Any, TypeVar, dataclass_transform

import msgpack
import numpy as np

T = TypeVar("T")

# Keys of type bytes cannot come from a user's JSON or YAML, so no data passes for a record.
_RECORD, _ARRAY = b"record", b"array"
_records: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def record(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that `pack` and `unpack` know by its name."""
    _records[cls.__name__] = dataclass(frozen=True)(cls)
    return cls


def pack(value: object) -> bytes:
    return msgpack.packb(value, default=_encode)


def unpack(data: bytes) -> Any:
    """The inverse of `pack`. Every sequence comes back as a tuple."""
    return msgpack.unpackb(data, object_hook=_decode, use_list=False)


def _encode(value: Any) -> dict[Any, Any]:
    if isinstance(value, np.ndarray):
        return {_ARRAY: value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    return {_RECORD: type(value).__name__} | {f.name: getattr(value, f.name) for f in fields(value)}


def _decode(value: dict[Any, Any]) -> Any:
    if _ARRAY in value:
        return np.frombuffer(value["data"], value[_ARRAY]).reshape(value["shape"])
    if _RECORD in value:
        return _records[value.pop(_RECORD)](**value)
    return value
