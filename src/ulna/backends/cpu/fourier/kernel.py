"""The kernel that follows a transform's schedule.

Each lane has a row of its own, so butterflies need no shuffles, and rows share no rounding error. A block of rows is
transposed into scratch memory, goes through the stages there, and is transposed back. Nothing is fused, so the bits
are the same for every target and number of lanes.
"""

from collections.abc import Iterator, Sequence

from ulna.backends.cpu.fourier.butterflies import Complex, butterfly
from ulna.backends.cpu.fourier.schedule import MIX, STAGE_WORDS
from ulna.backends.cpu.kernels.transpose import transposed_squares
from ulna.jit.language import Module
from ulna.jit.values import I32, DType, Pointer, Vec, join
from ulna.native.kernel import ADDRESS, NUMBER, Kernel, Layout
from ulna.records import record


@record
class Fft:
    """An item is a share of the blocks of rows, and has scratch memory for two blocks."""

    dtype: DType
    lanes: int
    radices: tuple[int, ...]

    @property
    def layout(self) -> Layout:
        addresses = ("x", "x_rows", "y", "scratch", "stages", "sources", "factors")
        numbers = ("rows", "shares", "block_bytes", "stage_count", "given", "reads", "planes", "plane_length")
        return {**dict.fromkeys(addresses, ADDRESS), **dict.fromkeys(numbers, NUMBER)}

    def emit(self, module: Module, name: str) -> None:
        _Emitter(self, Kernel(module, name, self.layout)).emit()


class _Emitter:
    def __init__(self, spec: Fft, kernel: Kernel) -> None:
        self.spec, self.kernel, self.function = spec, kernel, kernel.function
        self.itemsize = spec.dtype.itemsize
        self.vector_bytes = spec.lanes * self.itemsize
        self.number_bytes = 2 * self.vector_bytes

    def emit(self) -> None:
        kernel, function, lanes = self.kernel, self.function, self.spec.lanes
        kernel.load_arguments()
        rows, shares, block_bytes = map(kernel.number, ("rows", "shares", "block_bytes"))
        blocks, scratch = (rows + (lanes - 1)) / lanes, kernel.address("scratch") + kernel.begin * block_bytes * 2
        with function.loop(kernel.end * blocks / shares, start=kernel.begin * blocks / shares) as block:
            # The spare lanes of the last block repeat its last row.
            own_rows = [(block * lanes + lane).at_most(rows - 1) for lane in range(lanes)]
            self._read_rows(own_rows, scratch)
            self._write_rows(own_rows, self._run_stages(scratch, scratch + block_bytes))
        kernel.finish()

    def _word(self, table: Pointer, place: int = 0) -> Vec:
        return self.function.index((table + 4 * place).load(I32))

    def _scalars(self, table: Pointer, count: int) -> list[Vec]:
        return [(table + place * self.itemsize).load(self.spec.dtype) for place in range(count)]

    def _vector(self, address: Pointer) -> Vec:
        return address.load(self.spec.dtype, self.spec.lanes)

    def _number(self, address: Pointer) -> Complex:
        return Complex(self._vector(address), self._vector(address + self.vector_bytes))

    def _store(self, address: Pointer, number: Complex) -> None:
        address.store(number.real)
        (address + self.vector_bytes).store(number.imaginary)

    def _pieces(self, count: Vec) -> Iterator[tuple[Vec, int]]:
        """Loops over `count` columns: first a square at a time, then singly. Gives each one's column and width."""
        function, lanes = self.function, self.spec.lanes
        whole = count & -lanes
        with function.when(whole > 0), function.loop(whole, step=lanes) as column:
            yield column, lanes
        with function.when(whole < count), function.loop(count, start=whole) as column:
            yield column, 1

    def _read_rows(self, rows: Sequence[Vec], block: Pointer) -> None:
        kernel, function, dtype = self.kernel, self.function, self.spec.dtype
        starts = [kernel.address("x") + self._word(kernel.address("x_rows") + row * 4) for row in rows]
        reads, given = kernel.number("reads"), kernel.number("given")
        for column, width in self._pieces(given):
            pieces = [(start + column * self.itemsize).load(dtype, width) for start in starts]
            for place, vector in enumerate(transposed_squares(pieces) if width > 1 else [join(pieces)]):
                (block + (column + place) * self.vector_bytes).store(vector)
        with function.when(given < reads), function.loop(reads, start=given) as column:
            (block + column * self.vector_bytes).store(function.constant(0, dtype).spread(self.spec.lanes))

    def _write_rows(self, rows: Sequence[Vec], block: Pointer) -> None:
        """With two planes, a row has all its real parts and then all its imaginary ones."""
        kernel = self.kernel
        planes, length = kernel.number("planes"), kernel.number("plane_length")
        step = planes * self.vector_bytes
        with self.function.loop(planes) as plane:
            starts = [kernel.address("y") + (row * planes + plane) * length * self.itemsize for row in rows]
            for column, width in self._pieces(length):
                first = block + plane * self.vector_bytes + column * step
                # Adding zero clears the sign of a zero, which would turn the phase of an empty bin.
                vectors = [self._vector(first + step * place) + 0 for place in range(width)]
                pieces = transposed_squares(vectors) if width > 1 else map(vectors[0].lane, range(len(rows)))
                for start, piece in zip(starts, pieces, strict=True):
                    (start + column * self.itemsize).store(piece)

    def _run_stages(self, first: Pointer, second: Pointer) -> Pointer:
        """Returns whichever block holds the result."""
        kernel, function = self.kernel, self.function
        block, spare = function.variable(first), function.variable(second)
        sources, factors = (function.variable(kernel.address(name)) for name in ("sources", "factors"))
        with function.loop(kernel.number("stage_count")) as number:
            stage = kernel.address("stages") + number * (4 * STAGE_WORDS)
            kind, length, distance = (self._word(stage, place) for place in range(STAGE_WORDS))
            current, other, own_factors = block.get(), spare.get(), factors.get()
            with function.when(kind.equals(MIX)):
                self._mix(current, other, length, sources.get(), own_factors)
                block.set(other)
                spare.set(current)
                sources.set(sources.get() + length * 8)
                factors.set(own_factors + length * (8 * self.itemsize))
            for radix in self.spec.radices:
                with function.when(kind.equals(radix)):
                    self._pass(radix, current, length, distance, own_factors)
                    factors.set(own_factors + distance * (2 * (radix - 1) * self.itemsize))
        return block.get()

    def _mix(self, old: Pointer, new: Pointer, length: Vec, sources: Pointer, matrices: Pointer) -> None:
        with self.function.loop(length) as k:
            terms = []
            for side in range(2):
                x = self._number(old + self._word(sources + k * 8, side) * self.number_bytes)
                a, b, c, d = self._scalars(matrices + (k * 2 + side) * (4 * self.itemsize), 4)
                terms.append(Complex(x.real * a + x.imaginary * b, x.real * c + x.imaginary * d))
            self._store(new + k * self.number_bytes, terms[0] + terms[1])

    def _pass(self, radix: int, block: Pointer, length: Vec, distance: Vec, twiddles: Pointer) -> None:
        function, stride = self.function, distance * self.number_bytes
        with function.loop(length, step=distance * radix) as group, function.loop(distance) as j:
            first = block + (group + j) * self.number_bytes
            places = [first + stride * leg for leg in range(radix)]
            y = butterfly([*map(self._number, places)])
            self._store(first, y[0])
            for leg in range(1, radix):
                twiddle = self._scalars(twiddles + (j * (radix - 1) + (leg - 1)) * (2 * self.itemsize), 2)
                self._store(places[leg], y[leg].times(*twiddle))
