"""Protocol Buffers' wire format, decoded in place.

Tensors stay views of the file's bytes. The `protobuf` package would hold a second copy of every weight, and
importing `onnx` for its schema takes longer than loading a small model does.
"""

import struct
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from ulna.errors import ModelError
from ulna.ir import Array
from ulna.limits import MAX_NODES

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_DEPTH = 100
_MAX_SHARED_BYTES = 256


class Scalar(Enum):
    INT = auto()
    FLOAT = auto()
    TEXT = auto()
    BYTES = auto()
    PACKED = auto()
    """Numbers left encoded, as runs of bytes that join into a packed field."""


INT, FLOAT, TEXT, BYTES, PACKED = Scalar


class _Field(NamedTuple):
    number: int
    kind: Scalar | str
    """A scalar, or the name of a message class."""
    repeated: bool
    default: object


def one(number: int, kind: Scalar | str, default: object = None) -> Any:
    return _Field(number, kind, False, default)


def many(number: int, kind: Scalar | str) -> Any:
    return _Field(number, kind, True, ())


class Message:
    """Subclasses declare the fields that they want with `one` and `many`. The others are skipped."""

    fields: ClassVar[dict[int, tuple[str, Scalar | str, bool]]]
    classes: ClassVar[dict[str, type["Message"]]] = {}
    is_often_repeated: ClassVar[bool] = False
    """Whether files repeat the same small message many times. Equal ones are then decoded once, as one object."""

    def __init_subclass__(cls) -> None:
        declared = {name: field for name, field in vars(cls).items() if isinstance(field, _Field)}
        cls.fields = {field.number: (name, field.kind, field.repeated) for name, field in declared.items()}
        for name, field in declared.items():
            setattr(cls, name, field.default)
        Message.classes[cls.__name__] = cls


M = TypeVar("M", bound=Message)


def decode(kind: type[M], data: bytes) -> M:
    try:
        return _Decoder(data).message(kind, 0, len(data), 0)
    except (IndexError, ValueError) as error:
        problem = "it ends too soon" if isinstance(error, IndexError) else error
        raise ModelError(f"the ONNX file is damaged or incomplete ({problem}); export or fetch it again") from None


def varints(packed: bytes) -> Array:
    """Packed base-128 integers, as int64."""
    digits = np.frombuffer(packed, np.uint8)
    if packed.isascii():  # one digit each
        return digits.astype(np.int64)
    ends = np.flatnonzero(digits < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if lengths.sum() != digits.size or lengths.max(initial=0) > 10:
        raise ModelError("the ONNX file is damaged (a list of integers is malformed); export or fetch it again")
    numbers = digits[ends].astype(np.int64)
    for place in range(1, lengths.max(initial=0)):
        longer = lengths > place
        numbers[longer] = (numbers[longer] << 7) | (digits[ends[longer] - place] & 0x7F)
    return numbers


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        digit = data[at]
        at += 1
        number |= (digit & 0x7F) << shift
        if digit < 0x80:
            return number & (2**64 - 1), at
    raise ValueError("an integer is too long")


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self._data, self._view = data, memoryview(data)
        self._shared: dict[tuple[type[Message], bytes], Message] = {}

    def _inner_message(self, cls: type[Message], start: int, end: int, depth: int) -> Message:
        if not cls.is_often_repeated or end - start > _MAX_SHARED_BYTES:
            return self.message(cls, start, end, depth)
        key = (cls, self._data[start:end])
        if (message := self._shared.get(key)) is None:
            message = self._shared[key] = self.message(cls, start, end, depth)
        return message

    def message(self, cls: type[M], at: int, end: int, depth: int) -> M:
        if depth > _MAX_DEPTH:
            raise ModelError(f"the ONNX file nests its parts past the limit of {_MAX_DEPTH}")
        message, data = cls(), self._data
        values, fields = message.__dict__, cls.fields
        while at < end:
            # Most tags and lengths are one byte, for which a call would be the main cost.
            if (tag := data[at]) < 0x80:
                at += 1
            else:
                tag, at = _varint(data, at)
            wire, start = tag & 7, at
            if wire in (_DELIMITED, _VARINT):
                if (number := data[at]) < 0x80:
                    at += 1
                else:
                    number, at = _varint(data, at)
                if wire == _DELIMITED:
                    start, at = at, at + number
            elif wire in (_FIXED32, _FIXED64):
                at += 4 if wire == _FIXED32 else 8
            else:
                raise ValueError(f"byte {start - 1} starts no field")
            if at > end:
                raise IndexError
            if (field := fields.get(tag >> 3)) is None:
                continue
            name, kind, repeated = field
            value: object
            if kind is TEXT and wire == _DELIMITED:
                value = data[start:at].decode("utf-8", "replace")
            elif kind is INT and wire == _VARINT:
                value = number - 2**64 if number >= 2**63 else number
            elif wire == _DELIMITED and isinstance(kind, str):
                value = self._inner_message(Message.classes[kind], start, at, depth + 1)
            elif kind is PACKED or (kind is BYTES and wire == _DELIMITED):
                value = self._view[start:at]
            elif kind is FLOAT and wire == _FIXED32:
                (value,) = struct.unpack_from("<f", data, start)
            elif kind is INT and wire == _DELIMITED and repeated:
                values.setdefault(name, []).extend(varints(data[start:at]).tolist())
                continue
            else:
                raise ValueError(f"{cls.__name__}.{name} has the wrong type")
            if not repeated:
                values[name] = value
            elif name not in values:
                values[name] = [value]
            elif len(values[name]) < MAX_NODES or not isinstance(kind, str):
                values[name].append(value)
            else:
                raise ModelError(f"the ONNX file lists more {name} than the limit of {MAX_NODES:,}")
        return message
