"""From a photo, as people have them, to a model's input."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps, UnidentifiedImageError

from ulna import checks
from ulna.errors import InputError, OptionError
from ulna.files import PathLike
from ulna.ir import Array, TensorSpec, is_float, shape_text
from ulna.records import record
from ulna.runtime import Model

FORMATS = {
    **dict.fromkeys([".jpg", ".jpeg", ".jpe", ".jfif"], "JPEG"),
    **dict.fromkeys([".tif", ".tiff"], "TIFF"),
    **dict.fromkeys([".ppm", ".pgm", ".pbm"], "PPM"),
    **{f".{name.lower()}": name for name in ("PNG", "BMP", "GIF", "WEBP", "AVIF")},
}
"""Pillow's name for each suffix. It has more formats, but reading some of those starts other programs."""
SUFFIXES = (*FORMATS, ".heic", ".heif")
FULL_SIZE = "full size"

_READABLE = [
    name
    for name in dict.fromkeys(["JPEG", "PNG", *FORMATS.values()])
    if name != "AVIF" or find_spec("PIL.AvifImagePlugin")
]
"""Pillow tries these in turn, and imports its dozens of other plug-ins only if it gets past the first two."""
_MODES = {1: "L", 3: "RGB"}
_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class ImageOptions:
    """What the caller says about pictures. `mean` and `std` are on the scale of 0 to 255: one number, or three."""

    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    bgr: bool = False
    crop: bool = False
    """Keep the proportions by cutting the edges off, rather than stretching."""

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            numbers = checks.listed(getattr(self, name), Real, name, "one number, or three")
            object.__setattr__(self, name, tuple(map(float, numbers)))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep pixels instead of scaling them, and drops transparency."""
    if image.mode.startswith("I") or image.mode == "F":
        pixels = np.asarray(image, np.float32)
        # 32-bit pixels state no range, so white is the lowest usual value that no pixel exceeds.
        whites = {"F": (1, 255), "I": (255, 65535)}.get(image.mode, (65535,))
        white = next((level for level in whites if pixels.max() <= level), whites[-1])
        return Image.fromarray(np.rint(np.clip(pixels * (255 / white), 0, 255)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def open_image(path: PathLike, channels: int) -> Image.Image:
    """The picture upright and over white, in RGB or grey."""
    Image.preinit()
    try:
        # Given a name, Pillow maps the file, and then scrambles a TIFF that is to be rotated.
        with open(path, "rb") as file, Image.open(file, formats=_READABLE) as image:
            return _eight_bit(ImageOps.exif_transpose(image)).convert(_MODES[channels])
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a picture in a known format; save it as JPEG or PNG") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from None


def encoded(image: Image.Image, path: PathLike) -> bytes:
    """The picture in the format that the path's suffix names."""
    content, name = io.BytesIO(), FORMATS["." + str(path).rpartition(".")[2].lower()]
    try:
        image.save(content, name)
    except (KeyError, OSError, ValueError) as error:
        raise OptionError(f"{path} can't be written as {name}: {error}") from None
    return content.getvalue()


@record
class Scene:
    """The picture that a model was given, and how to map places in the input back to its pixels."""

    open: Callable[[], Image.Image]
    """Returns the upright picture in colour. It is a function because only a drawing needs the pixels."""
    region: tuple[float, float, float, float]
    """Left, top, right and bottom of the part that the model saw."""
    input_size: tuple[int, int]
    channels: int
    channels_first: bool
    bgr: bool = False
    pixel_range: tuple[Array, Array] | None = None
    """What black and white became in the input, if that is known."""

    @classmethod
    def of_array(cls, array: Array) -> Scene | None:
        """For an input that came as numbers, if it is shaped like one picture."""
        layout = _layout_of(array.shape)
        if layout not in ("NHWC", "NCHW") or len(array) != 1 or not array.size:
            return None
        pixels = array[0] if layout == "NHWC" else np.moveaxis(array[0], 0, -1)
        height, width, channels = pixels.shape

        def stretched() -> Image.Image:
            levels = np.nan_to_num(pixels.astype(np.float64)).repeat(3 // channels, 2)
            return Image.fromarray(np.rint((levels - levels.min()) * 255 / (np.ptp(levels) or 1)).astype(np.uint8))

        return cls(stretched, (0, 0, width, height), (width, height), channels, layout == "NCHW")

    def box(self, corners: ArrayLike) -> tuple[int, int, int, int]:
        """From two corners in fractions of the input to left, top, right and bottom in the picture's pixels."""
        start, end = np.reshape(self.region, (2, 2))
        points = start + np.sort(np.clip(np.reshape(corners, (2, 2)), 0, 1), 0) * (end - start)
        left, top, right, bottom = map(round, points.ravel().tolist())
        return left, top, right, bottom


def _layout_of(shape: Sequence[int | None]) -> str | None:
    if len(shape) == 4 and shape[3] in _MODES:
        return "NHWC"
    if len(shape) == 4 and shape[1] in _MODES:
        return "NCHW"
    if len(shape) == 3 and shape[2] in _MODES and shape[0] != 1:
        return "HWC"
    if len(shape) == 3 and shape[0] in (None, 1, 3):
        return "CHW" if shape[0] == 3 else "NHW"
    return None


def _centred(picture: tuple[int, int], wanted: tuple[int, int]) -> tuple[float, float, float, float]:
    """The largest box in the middle of a picture that has the proportions of `wanted`."""
    width, height = picture
    across, down = min(width, height * wanted[0] / wanted[1]), min(height, width * wanted[1] / wanted[0])
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


@dataclass(frozen=True)
class ImageReader:
    """Makes one input of one model from picture files."""

    spec: TensorSpec
    layout: str
    options: ImageOptions
    origin: str
    """Where the mean and std came from."""

    @classmethod
    def for_input(cls, model: Model, spec: TensorSpec, options: ImageOptions | None = None) -> Self:
        options = checks.instance(options, ImageOptions | None, "options", "an InputOptions") or ImageOptions()
        if (layout := _layout_of(spec.shape)) is None:
            shape = shape_text(spec.shape)
            raise InputError(f"input {spec.name!r} has shape {shape}, which is no picture's; give an .npy file")
        reader = cls(spec, layout, options, "as given")
        if reader.extent("N") not in (None, 1):
            raise InputError(
                f"input {spec.name!r} takes {spec.shape[0]} pictures at once; set its batch to 1 with --shape"
            )
        if options.mean or options.std:
            mean, std, origin = options.mean or (0,), options.std or (1,), reader.origin
            if 0 < max(mean) < 1 and max(std) < 1:
                raise OptionError("the mean and std are on the scale of 0 to 255; multiply yours by 255")
        else:
            mean, std, origin = reader._default_normalisation(model)
        if {len(mean), len(std)} - {1, reader.channels} or 0 in std or not np.isfinite([*mean, *std]).all():
            raise OptionError(f"the mean and std must be one finite number or {reader.channels}, and no std may be 0")
        return replace(reader, options=replace(options, mean=mean, std=std), origin=origin)

    def extent(self, axis: str) -> int | None:
        return self.spec.shape[self.layout.index(axis)] if axis in self.layout else 1

    @property
    def channels(self) -> int:
        return self.extent("C") or 1

    def _default_normalisation(self, model: Model) -> tuple[Sequence[float], Sequence[float], str]:
        spec, quantization = self.spec, self.spec.quantization
        if not quantization and not is_float(spec.dtype):
            return (128 if spec.dtype == np.int8 else 0,), (1,), "the input takes plain pixels"
        if spec == model.inputs[0] and isinstance(stated := model.metadata.get("normalization"), tuple):
            return stated[0], stated[1], "from the model's metadata"
        if quantization and spec.dtype.itemsize == 1:
            # Calibration maps pixel 0 to the lowest quantized value, and 255 to the highest.
            mean = (quantization.zero_points - spec.storage.bounds[0]).tolist()
            return mean, (1 / quantization.scales.astype(float)).tolist(), "from the input's quantization"
        guess = "a guess, so set --mean and --std if the model expects others"
        if self.channels == 1:
            return (0,), (255,), guess
        return (*_IMAGENET, guess) if self.layout.endswith("CHW") else ((127.5,), (127.5,), guess)

    def __call__(self, path: PathLike) -> Array:
        return self.read(path)[0]

    def read(self, path: PathLike) -> tuple[Array, Scene]:
        image = open_image(path, self.channels)
        size = (self.extent("W") or image.width, self.extent("H") or image.height)
        region = _centred(image.size, size) if self.options.crop else (0, 0, *image.size)
        resized = image.resize(size, Image.Resampling.BILINEAR, region)
        pixels = np.atleast_3d(np.asarray(resized))
        if self.options.bgr:
            pixels = pixels[..., ::-1]
        mean, std = np.array(self.options.mean, np.float32), np.array(self.options.std, np.float32)
        real, channels_first = (pixels - mean) / std, self.layout.endswith("CHW")
        pixel_range = -mean / std, (255 - mean) / std
        in_colour = partial(open_image, path, 3)
        scene = Scene(in_colour, region, size, self.channels, channels_first, self.options.bgr, pixel_range)
        if channels_first:
            real = np.moveaxis(real, -1, 0)
        if "C" not in self.layout:
            real = real[..., 0]
        if not self.spec.quantization and self.spec.dtype.kind in "iu":
            real = np.clip(np.rint(real), *self.spec.storage.bounds)
        return np.ascontiguousarray(self.spec.quantize(real[None] if "N" in self.layout else real)), scene

    def __str__(self) -> str:
        mean, std = (", ".join(f"{x:.6g}" for x in numbers) for numbers in (self.options.mean, self.options.std))
        mean, std = (f"[{text}]" if "," in text else text for text in (mean, std))
        width, height = self.extent("W"), self.extent("H")
        size = f"{'cropped' if self.options.crop else 'resized'} to {width}×{height}" if width and height else FULL_SIZE
        colours = "grey" if self.channels == 1 else "BGR" if self.options.bgr else "RGB"
        return f"{size}, {colours}, {self.layout}, (pixel - {mean}) / {std}: {self.origin}"
