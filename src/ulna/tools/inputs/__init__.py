"""A model's inputs: read from pictures, sound, NumPy files and text, or made up."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Literal, TypeAlias, get_args

import numpy as np

from ulna import checks
from ulna.errors import InputError, OptionError
from ulna.files import PathLike
from ulna.ir import Array, Shape, TensorSpec, fits, is_float, shape_text
from ulna.runtime import Model
from ulna.runtime.arguments import in_order, view
from ulna.runtime.model import loaded
from ulna.tools.inputs import audio, images
from ulna.tools.inputs.text_tensors import Numbers, read_numbers

Item: TypeAlias = PathLike | Array
Inputs: TypeAlias = Item | Sequence[Item] | Mapping[str, Item]
"""Arrays or files: in the model's order, by name, or as one .npz file."""
Meaning: TypeAlias = Literal["real", "stored"]

_PICTURE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_TEXT_SUFFIXES = ("", ".txt", ".csv", ".tsv")
_ACCEPTED = (
    "pictures (JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF, PPM), sound (WAV, FLAC, Ogg, MP3), "
    "NumPy's .npy and .npz, and numbers as UTF-8 text"
)


@dataclass(frozen=True)
class InputOptions(images.ImageOptions):
    values: Meaning | None = None
    """For a quantized input, whether a file's numbers are real values or the stored integers. By default, floats
    are real and integers are stored."""
    sample_rate: int | None = None
    """The rate at which the model takes sound. By default, the one that it states, or else 16 kHz."""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of(self.values, (None, *get_args(Meaning)), "values")
        if self.sample_rate is not None:
            checks.whole(self.sample_rate, "sample_rate", 1)


@dataclass
class Feed:
    """One run's arrays in the model's order, with a note on how each was made."""

    arrays: list[Array] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    scene: images.Scene | None = None
    """The first input that is a picture."""
    recordings: dict[int, audio.Recording] = field(default_factory=dict)
    """The inputs that are sound, by their places. `arrays` holds only the first window of each."""

    @property
    def window_count(self) -> int:
        return max((len(recording.windows) for recording in self.recordings.values()), default=1)

    @property
    def window_seconds(self) -> float | None:
        """The length of a window of sound, if there are several."""
        return next((each.window_seconds for each in self.recordings.values() if len(each.windows) > 1), None)

    def runs(self) -> Iterator[list[Array]]:
        """The arrays for each window of sound in turn. Other inputs stay the same."""
        if len(counts := sorted({len(recording.windows) for recording in self.recordings.values()})) > 1:
            raise InputError(f"the recordings must be equally long, but they fill {counts} windows")
        for number in range(self.window_count):
            sounds = {place: recording.windows[number] for place, recording in self.recordings.items()}
            yield [sounds.get(place, array) for place, array in enumerate(self.arrays)]


def default_shapes(model: Model) -> list[Shape]:
    """The shapes that the model was loaded for. A free dimension takes its stored size, or 1 if it is the batch."""
    shapes, names = [], {spec.name for spec in model.inputs}
    ports = [port for port in model.imported.main.inputs if port.spec.name in names]  # the others are state
    for spec, port in zip(model.inputs, ports, strict=True):
        if not spec.has_rank:
            raise OptionError(f"input {spec.name!r} declares no rank; give it a shape with --shape or shapes=")
        with_batch_of_one = (1, *spec.shape[1:]) if spec.shape else ()
        stored = port.stored_shape or with_batch_of_one
        extents = [old if new is None else new for old, new in zip(stored, spec.shape, strict=True)]
        if None in extents:
            raise OptionError(
                f"input {spec.name!r} has free dimensions, {shape_text(spec.shape)}; pin them with --shape or shapes="
            )
        shapes.append(tuple(n for n in extents if n is not None))
    return shapes


def random_inputs(model: Model, seed: int = 0) -> Feed:
    """Seeded noise. Plain wide integers are all 1, which is a valid index, mask and divisor."""
    rng, feed = np.random.default_rng(seed), Feed()
    for spec, shape in zip(model.inputs, default_shapes(model), strict=True):
        if spec.dtype.kind in "iu" and (spec.quantization or spec.dtype.itemsize == 1):
            array: Array = rng.integers(*spec.storage.bounds, shape, spec.dtype, endpoint=True)
        else:
            array = rng.uniform(-1, 1, shape) if is_float(spec.dtype) else np.ones(shape)
        feed.arrays.append(np.asarray(array).astype(spec.dtype))
        feed.notes[spec.name] = "made-up values"
    return feed


def _is_to_be_quantized(array: Array, spec: TensorSpec, meaning: Meaning | None) -> bool:
    is_real = array.dtype.kind == "f" if meaning is None else meaning == "real"
    return is_real and spec.quantization is not None


def as_stored(array: Array, spec: TensorSpec, meaning: Meaning | None, origin: object) -> Array:
    """`array` in the input's dtype. Real numbers are rounded, and integers that don't fit are an error."""
    if array.dtype.kind not in "biuf" or spec.dtype.kind in "OSU":
        return array
    if is_float(spec.dtype) or _is_to_be_quantized(array, spec, meaning):
        return spec.quantize(array)
    with np.errstate(invalid="ignore"):
        stored = array.astype(spec.dtype)
    if (wrong := array[stored != array]).size:
        remedy = "; if the numbers are real values, to be quantized, say so" if spec.quantization else ""
        raise InputError(f"{origin} holds {wrong[0]}, which input {spec.name!r} of {spec.dtype} can't store{remedy}")
    return stored


def _numpy_file(path: PathLike) -> dict[str, Array]:
    """An .npy file's array is named "arr_0", as is the first nameless one of an .npz file."""
    try:
        with open(path, "rb") as file:
            content = np.load(file)
            if isinstance(content, np.ndarray):
                return {"arr_0": content}
            return {name: np.asarray(content[name]) for name in content}
    except (OSError, ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        reason = "it must hold plain arrays, saved by NumPy" if "pickle" in str(error) else error
        raise InputError(f"{path} can't be read: {reason}") from None


def _is_npz(path: PathLike) -> bool:
    """Spreadsheets and documents are zip archives too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _kind(path: PathLike) -> Literal["numpy", "picture", "sound", "text"]:
    try:
        with open(checks.path(path, "an input"), "rb") as file:
            start = file.read(12) if Path(path).is_file() else b""  # a pipe can be read only once
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}") from None
    suffix = Path(path).suffix.lower()
    if start.startswith(b"\x93NUMPY") or suffix in (".npy", ".npz") or (start.startswith(b"PK") and _is_npz(path)):
        return "numpy"
    if suffix in audio.SUFFIXES or audio.MAGIC.match(start):
        return "sound"
    return "picture" if suffix in images.SUFFIXES or start.startswith(_PICTURE_MAGIC) else "text"


def _numbers(path: PathLike) -> Numbers:
    """Text is what is left when a file is of no other kind, so it may not be text at all."""
    try:
        return read_numbers(path)
    except InputError as error:
        if Path(path).suffix.lower() in _TEXT_SUFFIXES:
            raise
        raise InputError(f"{path} is of no known kind. Inputs can be {_ACCEPTED}. Read as text: {error}") from None


def _read(model: Model, index: int, path: PathLike, options: InputOptions, feed: Feed) -> tuple[Array, str]:
    """The array, and how it was made. A picture's scene and a sound's windows go into `feed`."""
    spec, kind = model.inputs[index], _kind(path)
    if kind == "picture":
        reader = images.ImageReader.for_input(model, spec, options)
        array, scene = reader.read(path)
        feed.scene = feed.scene or scene
        return array, str(reader)
    if kind == "sound":
        recording = feed.recordings[index] = audio.read_recording(model, spec, path, options.sample_rate)
        return recording.windows[0], recording.note
    if kind == "text":
        array = _numbers(path).shaped(default_shapes(model)[index], spec.name)
        whole_floats = array.dtype.kind == "f" and np.array_equal(array, np.rint(array))
        if spec.quantization and whole_floats and not options.values:
            raise InputError(
                f"{path} holds whole numbers written as decimals, and input {spec.name!r} is quantized; "
                "say whether they are real or stored values, with --values"
            )
        return _fitted(array, spec, options, path)
    saved = _numpy_file(path)
    if spec.name not in saved and len(saved) != 1:
        raise InputError(f"{path} has no array named {spec.name!r}; its arrays are {list(saved)}")
    return _fitted(saved.get(spec.name, next(iter(saved.values()))), spec, options, path)


def _fitted(array: Array, spec: TensorSpec, options: InputOptions, origin: object) -> tuple[Array, str]:
    """The array in the input's dtype, with a batch of 1 added if it lacks one, and a note on how it was converted."""
    if array.dtype.kind in "OSUc" and spec.dtype.kind not in "OSUc":
        raise InputError(f"{origin} must hold real numbers for input {spec.name!r}, not {array.dtype}")
    if spec.has_rank and fits((1, *array.shape), spec.shape):
        array = array[None]
    try:
        stored = as_stored(array, spec, options.values, origin)
    except InputError as error:
        raise InputError(f"{error} with --values real" if spec.quantization else str(error)) from None
    how = "real values quantized to" if _is_to_be_quantized(array, spec, options.values) else "as"
    return stored, f"{list(array.shape)}, {how} {spec.dtype}"


def _one_for_each(model: Model, inputs: Inputs) -> Sequence[Item]:
    """An array or a file for each of the model's inputs, in order."""
    if isinstance(inputs, Mapping):
        return in_order([inputs], model.inputs)
    items = inputs if isinstance(inputs, Sequence) and not isinstance(inputs, str | bytes) else [inputs]
    is_one_for_all = len(items) == 1 and len(model.inputs) > 1
    if is_one_for_all and isinstance(items[0], str | os.PathLike) and _kind(items[0]) == "numpy":
        return _unpacked(model, _numpy_file(items[0]))
    return in_order(items, model.inputs)


def _unpacked(model: Model, saved: dict[str, Array]) -> Sequence[Item]:
    """The inputs in an .npz file: in order if its arrays have no names, and otherwise by name."""
    if list(saved) == [f"arr_{i}" for i in range(len(saved))]:
        return in_order(list(saved.values()), model.inputs)
    wanted = {spec.name: saved[spec.name] for spec in model.inputs if spec.name in saved}
    return in_order([wanted or saved], model.inputs)  # if no name matches, the error names one of the file's


def read_inputs(model: Model, inputs: Inputs | None, options: InputOptions | None = None) -> Feed:
    """The arrays for one run. Without `inputs` they are made up."""
    loaded(model)
    options = checks.instance(options, InputOptions | None, "options", "an InputOptions") or InputOptions()
    if inputs is None:
        return random_inputs(model)
    feed = Feed()
    for index, (spec, item) in enumerate(zip(model.inputs, _one_for_each(model, inputs), strict=True)):
        if isinstance(item, str | os.PathLike):
            array, note = _read(model, index, item, options, feed)
        else:
            array, note = _fitted(view(item, spec), spec, options, "the array")
        feed.arrays.append(array)
        feed.notes[spec.name] = note
    for recording in feed.recordings.values():
        for spec, array in zip(model.inputs, feed.arrays, strict=True):
            audio.check_rate_input(recording, spec, array)
    if feed.arrays and not feed.scene and not feed.recordings:
        feed.scene = images.Scene.of_array(feed.arrays[0])
    return feed
