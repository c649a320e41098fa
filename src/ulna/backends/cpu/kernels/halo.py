"""Filling the gaps that a padded tensor leaves in its buffer."""

from ulna.jit.language import Module
from ulna.jit.values import I32, DType
from ulna.native.kernel import ADDRESS, SCALAR, Kernel, Layout
from ulna.records import record


@record
class Halo:
    """An item is a gap: its first byte and its length in bytes, as int32. No gap is shorter than `narrow` elements."""

    dtype: DType
    narrow: int
    wide: int
    """The elements that are stored at once in a gap that has as many."""

    @property
    def layout(self) -> Layout:
        return {"buffer": ADDRESS, "gaps": ADDRESS, "fill": SCALAR}

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        function, buffer, gaps = kernel.function, kernel.address("buffer"), kernel.address("gaps")
        fill = kernel.scalar("fill", self.dtype)
        narrow, wide = fill.spread(self.narrow), fill.spread(self.wide)
        with function.loop(kernel.end, start=kernel.begin) as number:
            gap = gaps + number * (2 * I32.itemsize)
            first, length = (function.index((gap + field * I32.itemsize).load(I32)) for field in range(2))
            for vector, applies in ((narrow, length < wide.nbytes), (wide, length >= wide.nbytes)):
                with function.when(applies):
                    last = length - vector.nbytes
                    (buffer + first + last).store(vector)
                    with function.loop(last, step=vector.nbytes) as offset:
                        (buffer + first + offset).store(vector)
        kernel.finish()
