"""Tensors as ExecuteNetwork prints, writes and compares them."""

import numpy as np

from ulna.errors import InputError
from ulna.ir import Array, Shape, TensorSpec, is_float
from ulna.tools.files import read_lines
from ulna.tools.inputs import as_stored
from ulna.tools.inputs.text_tensors import parse_numbers

_TYPE_NAMES = {
    "uint8": "QAsymmU8",
    "int8": "QAsymmS8",
    "int16": "QSymmS16",
    "int32": "Signed32",
    "int64": "Signed64",
    "bool": "Boolean",
    "bfloat16": "BFloat16",
}


def _type_name(array: Array | TensorSpec) -> str:
    return _TYPE_NAMES.get(array.dtype.name, array.dtype.name.capitalize())


def _numbers(array: Array) -> Array:
    return array.ravel().astype(np.uint8) if array.dtype == bool else array.ravel()


def description(spec: TensorSpec, shape: Shape) -> str:
    line = f"{spec.name}, [{','.join(map(str, shape))}], {_type_name(spec)}"
    if q := spec.quantization:
        line += f" Quantization Offset: {q.zero_points[0]} Quantization scale: {' '.join(f'{s:g}' for s in q.scales)}"
    return line


def printed(name: str, array: Array) -> str:
    layout = "{:f} " if is_float(array.dtype) else "{} "
    return f"{name}: " + "".join(map(layout.format, _numbers(array).tolist()))


def written(name: str, array: Array, *, bare: bool) -> str:
    """Floats get as many digits as bring them back exactly."""
    return ("" if bare else f"{name}, {_type_name(array)} : ") + "".join(f"{x!s} " for x in _numbers(array))


def read_back(path: str, name: str, like: Array) -> Array:
    first, *rest = read_lines(path)
    values = parse_numbers([first.rpartition(" : ")[2], *rest], path).values
    if values.size != like.size:
        raise InputError(f"{path} holds {values.size} numbers, but output {name!r} has {like.size}")
    return as_stored(values, TensorSpec(name, like.shape, like.dtype), "stored", path)


def byte_level_error(first: Array, second: Array) -> str:
    a, b = (np.frombuffer(array.tobytes(), np.uint8).astype(np.float64) for array in (first, second))
    error = np.sqrt(((a - b) ** 2).sum() / max(a.size, 1)) if a.size == b.size else np.inf
    return f"Byte level root mean square error: {error:g}"
