"""Framing a stream of audio, in TFLite Micro's Signal library. Each operator keeps samples from run to run."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.extents import span
from ulna.formats.tflite.attributes import Attributes
from ulna.formats.tflite.operators.operands import require_dtype
from ulna.formats.tflite.operators.registry import Use, custom_operator
from ulna.ir import BOOL, FLOAT32, INT32, Array, DType, Shape, TensorType, Value
from ulna.ops import Builder, constant
from ulna.ops.checks import require, require_size


def silence(shape: Shape, dtype: DType) -> Array:
    """Zeros that take no memory, once the limits on tensors allow them."""
    require_size(shape, dtype)
    return np.broadcast_to(np.zeros((), dtype), shape)


def _appended(b: Builder, history: Value, x: Value) -> tuple[Value, Value]:
    """The stream so far, and as much of its end as `history` had."""
    stream = b.concat([history, x], -1)
    return stream, b.slice(stream, -1, span(x.shape[-1], stream.shape[-1]))


def _delay_state(p: Attributes, inputs: Sequence[TensorType]) -> list[Array]:
    return [silence((*inputs[0].shape[:-1], p.count("delay_length", 0)), inputs[0].dtype)]


@custom_operator("SignalDelay", partial(Attributes, known="delay_length"), state=_delay_state)
def delay(b: Builder, use: Use[Attributes], x: Value) -> list[Value]:
    stream, history = _appended(b, use.state[0], x)
    return [b.slice(stream, -1, span(x.shape[-1])), history]


def _framer_state(p: Attributes, inputs: Sequence[TensorType]) -> list[Array]:
    """The samples that are held, and how many more must come before they are all real."""
    size, step, prefill = p.count("frame_size"), p.count("frame_step"), p.get("prefill", bool, False)
    require(size >= step, f"frames of {size} samples can't be {step} apart")
    held = size - step if prefill else (size - 1) // step * step
    return [silence((*inputs[0].shape[:-1], held), inputs[0].dtype), np.array(0 if prefill else held, INT32)]


@custom_operator("SignalFramer", partial(Attributes, known="frame_size frame_step prefill"), state=_framer_state)
def framer(b: Builder, use: Use[Attributes], x: Value) -> list[Value]:
    (history, lacking), size, step = use.state, use.options.count("frame_size"), use.options.count("frame_step")
    require(x.rank and x.shape[-1] % step == 0, f"{list(x.shape)} is no whole number of steps of {step}")
    stream, history = _appended(b, history, x)
    starts = b.unsqueeze(b.mul(b.arange(x.shape[-1] // step, INT32), step), [1])
    frames = b.gather(stream, b.add(starts, b.arange(size, INT32)), -1)
    return [frames, b.map("equal", lacking, 0), history, b.map("max", b.sub(lacking, x.shape[-1]), 0)]


def _stacked_frames(p: Attributes) -> int:
    return p.count("stacker_left_context", 0) + 1 + p.count("stacker_right_context", 0)


def _stacker_state(p: Attributes, inputs: Sequence[TensorType]) -> list[Array]:
    """The latest frames, whether there have been any, and how many runs must pass before the next stack."""
    stack = silence((_stacked_frames(p) * p.count("num_channels"),), inputs[0].dtype)
    return [stack, np.array(False, BOOL), np.array(p.count("stacker_right_context", 0), INT32)]


_STACKER_OPTIONS = "num_channels stacker_left_context stacker_right_context stacker_step"


@custom_operator("SignalStacker", partial(Attributes, known=_STACKER_OPTIONS), state=_stacker_state)
def stacker(b: Builder, use: Use[Attributes], x: Value) -> list[Value]:
    """The first frame stands in for those before it."""
    (stack, has_begun, wait), p = use.state, use.options
    require(x.shape == (p.count("num_channels"),), f"a frame of shape {list(x.shape)} doesn't fit num_channels")
    repeated = b.reshape(b.broadcast(x, (_stacked_frames(p), *x.shape)), stack.shape)
    stack = b.select(has_begun, _appended(b, stack, x)[1], repeated)
    is_due = b.map("equal", wait, 0)
    return [stack, is_due, stack, constant(True), b.sub(b.select(is_due, p.count("stacker_step"), wait), 1)]


def _overlap_state(p: Attributes, inputs: Sequence[TensorType]) -> list[Array]:
    return [silence((*inputs[0].shape[:-2], *inputs[0].shape[-1:]), inputs[0].dtype)]


@custom_operator("SignalOverlapAdd", partial(Attributes, known="T frame_step"), state=_overlap_state)
def overlap_add(b: Builder, use: Use[Attributes], frames: Value) -> list[Value]:
    """Integers saturate after each frame."""
    require_dtype(frames, np.int16, FLOAT32)
    step = use.options.count("frame_step")
    require(frames.rank > 1 and frames.shape[-1] >= step, f"{list(frames.shape)} holds no frames {step} apart")

    def add_frame(inner: Builder, arguments: Sequence[Value]) -> list[Value]:
        total = inner.cast(inner.add(*(inner.cast(x, FLOAT32) for x in arguments)), frames.dtype)
        done, pending = inner.split(total, -1, (step, total.shape[-1] - step))
        return [inner.pad(pending, [*[(0, 0)] * (total.rank - 1), (0, step)]), done]

    pending, done = b.scan(add_frame, use.state, [b.move_axis(frames, -2, 0)])
    return [b.reshape(b.move_axis(done, 0, -2), (*frames.shape[:-2], frames.shape[-2] * step)), pending]
