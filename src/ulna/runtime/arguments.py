"""Turning what a caller passes into the arrays that a plan takes, or into an error that says what to change."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.ir import Array, Shape, TensorSpec, fits, is_float, shape_text
from ulna.limits import MAX_TENSOR_BYTES


def in_order(given: Sequence[Any], specs: Sequence[TensorSpec], what: str = "input") -> Sequence[Any]:
    """One item for each spec, from items in order or from one mapping by name."""
    if len(given) == 1 and type(given[0]) is not np.ndarray and isinstance(named := given[0], (dict, Mapping)):
        if len(named) == len(specs):
            try:
                return [named[spec.name] for spec in specs]
            except KeyError:
                pass
        names = [spec.name for spec in specs]
        problems = [f"there is no {what} named {name!r}" for name in named if name not in names]
        problems += [f"the {what} {name!r} is missing" for name in names if name not in named]
        raise InputError(f"{'; '.join(problems) or 'names repeat'}. The model's {what}s are {names}")
    if len(given) != len(specs):
        listed = what == "input" and len(given) == 1 and isinstance(given[0], list | tuple)
        remedy = "; pass them as separate arguments, or as a dict" if listed else ""
        names = [spec.name for spec in specs]
        raise InputError(f"the model has {len(specs)} {what}(s), {names}, but {len(given)} were given{remedy}")
    return given


def view(item: Any, spec: TensorSpec) -> Array:
    """An array over the memory of an array, a DLPack tensor or a buffer. Anything else is copied."""
    if isinstance(item, np.ndarray):
        return np.asarray(item)
    if hasattr(item, "__dlpack__"):
        try:
            return np.from_dlpack(item)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the memory given for {spec.name!r} can't be shared: {error}") from error
    try:
        array = np.asarray(memoryview(item))
    except (TypeError, ValueError):
        return _from_python(item, spec)
    if array.dtype != np.uint8 or array.ndim != 1 or isinstance(item, np.generic):
        return array
    try:  # raw bytes take the tensor's type and shape
        return array.view(spec.dtype).reshape([-1 if n is None else n for n in spec.shape] if spec.has_rank else -1)
    except ValueError:
        raise InputError(
            f"{array.size} bytes don't make {spec.name!r}, {shape_text(spec.shape)} {spec.dtype}"
        ) from None


def _from_python(item: Any, spec: TensorSpec) -> Array:
    """Python's numbers have no width, so they take the tensor's type if it holds them."""
    try:
        array = np.asarray(item)
        if isinstance(item, list | tuple | int | float) and array.dtype.kind in "iuf":
            converted = array.astype(spec.dtype) if is_float(spec.dtype) or array.dtype.kind != "f" else array
            return converted if is_float(spec.dtype) or np.array_equal(converted, array) else array
    except (TypeError, ValueError) as error:
        raise InputError(f"what was given for {spec.name!r} is not an array: {error}") from error
    return array


def input_array(item: Any, spec: TensorSpec) -> Array:
    """`item` as a contiguous, aligned array of the spec's dtype. It is copied only if it is not one already."""
    array = item if type(item) is np.ndarray else view(item, spec)
    if array.dtype == spec.dtype and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    native = array.dtype.newbyteorder("=")
    if native != spec.dtype and not (native == np.float64 and spec.dtype == np.float32):
        if array.dtype.kind in "OSU":
            raise InputError(f"input {spec.name!r} must be an array of {spec.dtype}, not a {type(item).__name__}")
        remedy = f"convert it with .astype('{spec.dtype}')"
        if spec.quantization:
            remedy = "it is quantized, so convert real values with its spec's .quantize(x)"
        raise InputError(f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}; {remedy}")
    if array.size * spec.dtype.itemsize > MAX_TENSOR_BYTES:
        raise InputError(f"input {spec.name!r} of shape {shape_text(array.shape)} is past the limit of 2 GiB; split it")
    with np.errstate(over="ignore"):
        return array.astype(spec.dtype, order="C")


def bound_array(item: Any, spec: TensorSpec) -> Array:
    """An array over the memory of `item`, which a plan can read as it is."""
    array = view(item, spec)
    if array.base is None and array is not item:
        raise InputError(f"input {spec.name!r} can't be bound: a {type(item).__name__} shares no memory")
    if input_array(array, spec) is not array:
        raise InputError(f"input {spec.name!r} can't be bound: it must be contiguous, aligned {spec.dtype}")
    check_shape(array.shape, spec)
    return array


def check_shape(shape: Shape, spec: TensorSpec, remedy: str = "resize it, or load the model with shapes=") -> None:
    if fits(shape, spec.shape):
        return
    if fits((1, *shape), spec.shape):
        remedy = "add the batch axis with x[None]"
    elif len(shape) != len(spec.shape):
        remedy = "reshape it"
    elif len(shape) > 2 and fits((shape[0], *shape[2:], shape[1]), spec.shape):
        remedy = "it looks channels-first and the model is channels-last, so use np.moveaxis(x, 1, -1)"
    elif len(shape) > 2 and fits((shape[0], shape[-1], *shape[1:-1]), spec.shape):
        remedy = "it looks channels-last and the model is channels-first, so use np.moveaxis(x, -1, 1)"
    raise InputError(f"input {spec.name!r} must have shape {shape_text(spec.shape)}, not {shape_text(shape)}; {remedy}")


def output_arrays(out: Any, specs: Sequence[TensorSpec]) -> list[Array]:
    """Writable arrays over the caller's buffers: a sequence, a mapping by name, or one buffer."""
    arrays: list[Array] = []
    for item, spec in zip(
        in_order(out if isinstance(out, list | tuple) else [out], specs, "output"), specs, strict=True
    ):
        array = item if type(item) is np.ndarray else view(item, spec)
        if not array.flags.writeable or (array is not item and array.base is None):
            raise InputError(f"the buffer for output {spec.name!r} is not writable memory")
        if not spec.has_type:
            raise InputError(f"output {spec.name!r} declares no type; run the model once before giving it a buffer")
        if array.dtype != spec.dtype:
            raise InputError(f"the buffer for output {spec.name!r} must be {spec.dtype}, not {array.dtype}")
        if any(np.shares_memory(array, other) for other in arrays):
            raise InputError(f"the buffer for output {spec.name!r} overlaps another output's; give each its own")
        arrays.append(array)
    return arrays


def check_output_shapes(out: Sequence[Array], shapes: Sequence[Shape], names: Sequence[str]) -> None:
    for buffer, shape, name in zip(out, shapes, names, strict=False):
        if buffer.shape != shape:
            wrong = shape_text(buffer.shape)
            raise InputError(f"the buffer for output {name!r} must have shape {shape_text(shape)}, not {wrong}")


def usable_in_place(out: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether all are arrays, and a backend may write straight into `out`."""
    others = list(inputs)
    for buffer in out:
        if type(buffer) is not np.ndarray or not buffer.flags.carray:
            return False
        for other in others:
            if type(other) is not np.ndarray or np.may_share_memory(buffer, other):
                return False
        others.append(buffer)
    return True
