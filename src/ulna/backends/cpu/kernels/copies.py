"""Several short copies in one step.

A streaming model copies a few hundred bytes of state into and out of each layer. That takes less time than it does to
start a step and set up a loop nest.
"""

from ulna.jit.language import Module
from ulna.jit.values import U8
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.records import record


@record
class ShortCopies:
    """Each copy is of contiguous bytes, and its last piece overlaps the one before."""

    widths: tuple[int, ...]
    """For each copy, the bytes that it moves at a time."""

    @property
    def layout(self) -> Layout:
        """A shift is added to each byte, to make signed ones unsigned or the reverse."""
        addresses, numbers = [ADDRESS] * len(self.widths), [NUMBER] * len(self.widths)
        return {"sources": addresses, "destinations": addresses, "sizes": numbers, "shifts": numbers}

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        sources, destinations = kernel.addresses("sources"), kernel.addresses("destinations")
        sizes, shifts = kernel.numbers("sizes"), kernel.numbers("shifts")
        for width, source, destination, size, shift in zip(
            self.widths, sources, destinations, sizes, shifts, strict=True
        ):
            last, shift_bytes = size - width, shift.cast(U8).spread(width)
            with kernel.function.loop(last, step=width) as offset:
                (destination + offset).store((source + offset).load(U8, width) + shift_bytes)
            (destination + last).store((source + last).load(U8, width) + shift_bytes)
        kernel.finish()
