"""The bookkeeping steps of a loop over parts (`lower/parts.py`)."""

from ulna.jit.language import Module
from ulna.jit.values import I32, DType, Pointer, Vec
from ulna.native.kernel import ADDRESS, NUMBER, SCALAR, Kernel, Layout
from ulna.native.steps import JUMP, Base
from ulna.records import record


def _cursor(kernel: Kernel, number: Vec) -> Pointer:
    return kernel.bases + (number + Base.FIRST_CURSOR) * number.nbytes


@record
class SetCursor:
    @property
    def layout(self) -> Layout:
        return {"cursor": NUMBER, "start": ADDRESS}

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        _cursor(kernel, kernel.number("cursor")).store(kernel.address("start"))
        kernel.finish()


@record
class NextPart:
    """Counts a part. Unless that was the last, it moves each cursor on by its int32 in `strides`, and jumps."""

    @property
    def layout(self) -> Layout:
        return {"part": ADDRESS, "parts": NUMBER, "first_cursor": NUMBER, "cursors": NUMBER, "strides": ADDRESS}

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        function, part = kernel.function, kernel.address("part")
        part.store(done := part.load(I32) + 1)
        with function.when(function.index(done) >= kernel.number("parts")):
            kernel.finish()
        with function.when(kernel.number("cursors") > 0), function.loop(kernel.number("cursors")) as number:
            cursor = _cursor(kernel, kernel.number("first_cursor") + number)
            stride = (kernel.address("strides") + number * I32.itemsize).load(I32)
            cursor.store(cursor.load_pointer() + function.index(stride))
        kernel.finish(JUMP)


@record
class ClearRows:
    """Fills those rows of a band that lie above or below the image. An item is one image or strip of the batch.

    In part `p`, the band of item `i` starts at the image's row `first_row + p * trip_rows + i * strip_rows`.
    """

    dtype: DType
    lanes: int

    @property
    def layout(self) -> Layout:
        numbers = "rows", "row_bytes", "image_bytes", "filled_bytes", "first_row", "trip_rows", "strip_rows", "height"
        return {"band": ADDRESS, "part": ADDRESS, "fill": SCALAR, **dict.fromkeys(numbers, NUMBER)}

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        function, fill = kernel.function, kernel.scalar("fill", self.dtype).spread(self.lanes)
        part, filled_bytes = function.index(kernel.address("part").load(I32)), kernel.number("filled_bytes")
        first_row = kernel.number("first_row") + part * kernel.number("trip_rows")
        with function.loop(kernel.end, start=kernel.begin) as image, function.loop(kernel.number("rows")) as row:
            start = kernel.address("band") + image * kernel.number("image_bytes") + row * kernel.number("row_bytes")
            in_image = first_row + image * kernel.number("strip_rows") + row
            is_outside = (in_image < 0) | (in_image >= kernel.number("height"))
            with function.when(is_outside), function.loop(filled_bytes, step=fill.nbytes) as offset:
                (start + offset.at_most(filled_bytes - fill.nbytes)).store(fill)
        kernel.finish()
