"""Frozen records as msgpack, with arrays as raw bytes: for messages and for the ledger."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any, dataclass_transform

import msgpack
import numpy as np

# Keys of type bytes cannot come from a user's JSON or YAML, so no data passes for a record.
_RECORD, _ARRAY, _AGAIN = b"record", b"array", b"again"
_NUMBER = b"number"
_records: dict[str, type] = {}


@dataclass_transform(frozen_default=True)
def record[T](cls: type[T]) -> type[T]:
    """Make a frozen dataclass that `pack` and `unpack` know by its name.

    One whose class is `packed_once` has a `digest`, and only that is written when it comes again.
    """
    _records[cls.__name__] = dataclass(frozen=True)(cls)
    return cls


def pack(value: object) -> bytes:
    return msgpack.packb(value, default=partial(_encode, set()))


def unpack(data: bytes) -> Any:
    """The inverse of `pack`. Every sequence comes back as a tuple."""
    return msgpack.unpackb(data, object_hook=partial(_decode, {}), use_list=False)


def _encode(written: set[str], value: Any) -> dict[Any, Any]:
    if isinstance(value, int):  # JSON has no limit on its numbers, and msgpack has
        return {_NUMBER: hex(value)}
    if isinstance(value, np.ndarray):
        return {_ARRAY: value.dtype.str, "shape": value.shape, "data": value.tobytes()}
    if hasattr(value, "packed_once"):
        if value.digest in written:
            return {_AGAIN: value.digest}
        written.add(value.digest)
    return {_RECORD: type(value).__name__} | {f.name: getattr(value, f.name) for f in fields(value)}


def _decode(read: dict[str, Any], value: dict[Any, Any]) -> Any:
    if _NUMBER in value:
        return int(value[_NUMBER], 16)
    if _ARRAY in value:
        return np.frombuffer(value["data"], value[_ARRAY]).reshape(value["shape"])
    if _RECORD in value:
        made = _records[value.pop(_RECORD)](**value)
        return read.setdefault(made.digest, made) if hasattr(made, "packed_once") else made
    return read[value[_AGAIN]] if _AGAIN in value else value
