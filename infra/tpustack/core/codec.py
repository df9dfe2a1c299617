"""Turns dataclasses into JSON and back, checking each value against its annotation.

Unknown keys are ignored and missing ones take their defaults, so a release can add a field. Python 3.8 evaluates the
annotations, which is why these dataclasses use `List` and `Optional`.
"""

from __future__ import annotations

import dataclasses
import json
from enum import Enum
from functools import lru_cache
from typing import Any, Callable, TypeVar, cast, get_args, get_origin, get_type_hints

from tpustack.core.errors import NewerFormatError, TpustackError

FORMAT = 2

T = TypeVar("T")
_Decoder = Callable[[object], object]


class DecodeError(ValueError):
    """The JSON does not have the shape of the type."""


class DamagedRecordError(TpustackError):
    """A stored record is not the JSON that we wrote."""


def dumps(value: object) -> bytes:
    return json.dumps(value, default=_as_json, separators=(",", ":")).encode()


def to_json(value: object) -> object:
    return cast(object, json.loads(dumps(value)))


def _as_json(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def decode(kind: type[T], data: object) -> T:
    return cast(T, _decoder(cast(Any, kind))(data))


def load_record(kind: type[T], content: bytes, where: str) -> T:
    """Decode a stored record. A newer format and damage are each an error that names `where`."""
    try:
        data = json.loads(content)
        require_known_format(data, where)
        return decode(kind, data)
    except (ValueError, RecursionError) as error:
        raise DamagedRecordError(f"{where} is damaged ({error}). Restore or delete it.") from None


def require_known_format(data: object, where: str) -> None:
    number = data.get("format") if isinstance(data, dict) else None
    if isinstance(number, (int, float)) and number > FORMAT:
        raise NewerFormatError(where)


@lru_cache(maxsize=None)
def _decoder(kind: Any) -> _Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is not None and type(None) in arguments:
        return _optional(_decoder(arguments[0]))
    if origin is list:
        return _list(_decoder(arguments[0]))
    if origin is tuple:
        return _tuple(arguments)
    if origin is dict:
        return _dict(arguments[1])
    if dataclasses.is_dataclass(kind):
        return _dataclass(kind)
    if issubclass(kind, Enum):
        return _enum(kind)
    return _scalar(kind)


def _optional(inner: _Decoder) -> _Decoder:
    return lambda data: None if data is None else inner(data)


def _list(item: _Decoder) -> _Decoder:
    def decode_list(data: object) -> object:
        if not isinstance(data, list):
            raise DecodeError("expected a list")
        return [item(value) for value in data]

    return decode_list


def _tuple(kinds: tuple[object, ...]) -> _Decoder:
    items = [_decoder(kind) for kind in kinds]

    def decode_tuple(data: object) -> object:
        if not isinstance(data, list) or len(data) != len(items):
            raise DecodeError(f"expected a list of {len(items)}")
        if tuple(map(type, data)) == kinds:  # a manifest has a tuple of plain values for every file
            return tuple(data)
        return tuple([item(value) for item, value in zip(items, data)])

    return decode_tuple


def _dict(kind: object) -> _Decoder:
    item = _decoder(kind)

    def decode_dict(data: object) -> object:
        if not isinstance(data, dict):
            raise DecodeError("expected an object")
        if set(map(type, data.values())) == {kind}:
            return dict(data)
        return {key: item(value) for key, value in data.items()}

    return decode_dict


def _enum(kind: type[Enum]) -> _Decoder:
    def decode_enum(data: object) -> object:
        try:
            return kind(data)
        except ValueError:
            raise DecodeError(f"unknown value {data!r}") from None

    return decode_enum


def _scalar(kind: type) -> _Decoder:
    def decode_scalar(data: object) -> object:
        if type(data) is kind or kind is object:
            return data
        if kind is float and type(data) is int:
            return data
        if kind is int and isinstance(data, float) and data.is_integer():  # Pulumi stores every number as a float
            return int(data)
        raise DecodeError(f"expected {kind.__name__}")

    return decode_scalar


def _dataclass(kind: Any) -> _Decoder:
    hints = get_type_hints(kind)
    fields = [(field.name, _decoder(hints[field.name]), _has_default(field)) for field in dataclasses.fields(kind)]

    def decode_dataclass(data: object) -> object:
        if not isinstance(data, dict):
            raise DecodeError("expected an object")
        values = {}
        for name, decode_field, has_default in fields:
            if name in data or not has_default:
                try:
                    values[name] = decode_field(data.get(name))  # Pulumi drops nulls
                except DecodeError as error:
                    raise DecodeError(f"{name}: {error}") from None
        return kind(**values)

    return decode_dataclass


def _has_default(field: dataclasses.Field[object]) -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
