"""Boxes and masks, drawn over the picture in which they were found."""

import colorsys
import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ulna.ir import Array
from ulna.terminal import printable
from ulna.tools.inputs.images import Scene
from ulna.tools.outputs.detections import Detection
from ulna.tools.outputs.maps import Segment

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc")
"""Pillow's own font has few letters beyond ASCII."""
_LONGEST_LABEL = 32
_TINT, _SHADE = 140, 150
_GOLDEN_RATIO = 0.618


def _colour(index: int) -> tuple[int, ...]:
    """Light enough for black text. Neighbouring classes get distant hues."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + index * _GOLDEN_RATIO) % 1, 0.68, 1))


@functools.cache
def _font(name: str | None, size: int) -> Font | None:
    try:
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    except OSError:
        return None


def _can_write(font: Font, text: str) -> bool:
    missing = bytes(font.getmask("\uffff"))
    return all(letter.isascii() or bytes(font.getmask(letter)) != missing for letter in text)


class _Canvas:
    """The picture, darkened where it was cropped off."""

    def __init__(self, scene: Scene) -> None:
        image = scene.open()
        shade = Image.new("L", image.size, _SHADE)
        shade.paste(0, scene.box((0, 0, 1, 1)))
        image.paste("black", mask=shade)
        self.image, self.pen = image, ImageDraw.Draw(image)
        self.text_size = max(11, round(max(image.size) / 45))
        self.tag_height = round(1.4 * self.text_size)

    def _wording(self, item: Detection | Segment) -> tuple[str, Font | None]:
        """The label in a font that has its letters, or else the class's number."""
        label = printable(item.label or "")
        label = label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."
        for name in (None, *_SYSTEM_FONTS) if label else ():
            if (font := _font(name, self.text_size)) and _can_write(font, label):
                return label, font
        return f"class {item.index}", _font(None, self.text_size)

    def tag(self, item: Detection | Segment, figure: str, left: float, top: float) -> None:
        """A label on its class's colour, moved if need be to stay inside the picture."""
        label, font = self._wording(item)
        text, margin = f"{label} {figure}", self.text_size / 3
        width = self.pen.textlength(text, font) + 2 * margin
        left, top = max(min(left, self.image.width - width), 0), max(top, 0)
        self.pen.rectangle((left, top, left + width, top + self.tag_height), _colour(item.index))
        self.pen.text((left + margin, top + self.tag_height / 2), text, "black", font, anchor="lm")


def boxes(scene: Scene, detections: Sequence[Detection]) -> Image.Image:
    """The best are drawn last, and labels after all boxes, so that nothing hides them."""
    canvas = _Canvas(scene)
    for found in reversed(detections):
        canvas.pen.rectangle(found.box, outline=_colour(found.index), width=max(2, canvas.text_size // 6))
    for found in reversed(detections):
        canvas.tag(found, f"{found.score:.2f}", found.box[0], found.box[1] - canvas.tag_height)
    return canvas.image


def mask(scene: Scene, classes: Array, segments: Sequence[Segment]) -> Image.Image:
    """Each class but the background is tinted, and has a line in the key."""
    tinted = [segment for segment in segments if not segment.is_background]
    tints = np.zeros((*classes.shape, 4), np.uint8)
    for segment in tinted:
        tints[classes == segment.index] = (*_colour(segment.index), _TINT)
    left, top, right, bottom = scene.box((0, 0, 1, 1))
    overlay = Image.fromarray(tints).resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BILINEAR)
    canvas = _Canvas(scene)
    canvas.image.paste(overlay, (left, top), overlay)
    lines = canvas.image.height // 2 // canvas.tag_height  # the key covers half of the height at most
    for line, segment in enumerate(tinted[:lines]):
        canvas.tag(segment, f"({segment.share:.1%})", 0, line * canvas.tag_height)
    return canvas.image
