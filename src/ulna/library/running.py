"""A library's signatures and contexts, which are used as those of `ulna.load` are."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from ctypes import c_void_p
from types import MappingProxyType
from typing import Any, NoReturn, Self

import numpy as np

from ulna import checks, descriptor
from ulna.errors import Error, RunError
from ulna.ir import Array, Quantization, TensorSpec, dtype_named
from ulna.library.opening import Image
from ulna.memory import address_of, allocate
from ulna.runtime import arguments, cpus
from ulna.runtime.forking import ForkSafeLock
from ulna.runtime.result import Result, Signatures, result_type


def _spec(tensor: descriptor.Tensor) -> TensorSpec:
    quantization = None
    if count := tensor.scale_count:
        quantization = Quantization(tensor.scales[:count], tensor.zero_points[:count], tensor.quantized_axis)
    shape = tuple(tensor.shape[: tensor.rank])
    return TensorSpec(tensor.name.decode(), shape, dtype_named(tensor.dtype.decode()), quantization)


def _addresses(arrays: Sequence[Array]) -> Any:
    return (c_void_p * len(arrays))(*map(address_of, arrays))


class _Engine:
    """What a library's contexts share: its code and its threads. A run that is under way keeps it alive."""

    def __init__(self, path: str, threads: int) -> None:
        image = Image(path)
        self.descriptor, self.run = image.descriptor, image.descriptor.run
        self.threads = image.descriptor.start_threads(threads)
        weakref.finalize(self, self._stop, image, self.threads).atexit = False

    @staticmethod
    def _stop(image: Image, threads: int | None) -> None:
        image.descriptor.stop_threads(threads)


class _Workspace:
    """A context's state and working memory, which one run uses at a time."""

    def __init__(self, engine: _Engine) -> None:
        self._engine: _Engine | None = engine
        self._lock = ForkSafeLock()
        try:
            self._memory = allocate(engine.descriptor.workspace_bytes)
        except MemoryError as error:
            raise RunError(f"there is not enough memory for a workspace: {error}") from None
        self._address = address_of(self._memory)
        self.reset()

    @property
    def engine(self) -> _Engine:
        if self._engine is None:
            raise Error("the library, or this context of it, is closed")
        return self._engine

    def reset(self) -> None:
        with self._lock.held:
            self.engine.descriptor.init(self._address)

    def run(self, signature: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._lock.held:
            engine = self.engine
            if status := engine.run(signature, _addresses(inputs), _addresses(outputs), self._address, engine.threads):
                raise RunError(engine.descriptor.explain(status).decode())

    def close(self) -> None:
        with self._lock.held:
            self._engine, self._memory = None, allocate(0)


class LibrarySignature:
    """A function from input arrays to output arrays."""

    def __init__(self, workspace: _Workspace, number: int) -> None:
        self._workspace, self._number = workspace, number
        signature = workspace.engine.descriptor.signatures[number]
        self.inputs = tuple(map(_spec, signature.inputs[: signature.input_count]))
        self.outputs = tuple(map(_spec, signature.outputs[: signature.output_count]))
        self._result_type = result_type(tuple(spec.name for spec in self.outputs))
        self._output_shapes: list[Any] = [spec.shape for spec in self.outputs]

    def run(self, *inputs: Any, out: Any = None) -> Result:
        """The outputs for `inputs`: arrays in order, or one dict by name.

        They are fresh arrays, unless `out` gives buffers to write them into.
        """
        arrays = list(map(arguments.input_array, arguments.in_order(inputs, self.inputs), self.inputs))
        for array, spec in zip(arrays, self.inputs, strict=True):
            if array.shape != spec.shape:
                arguments.check_shape(array.shape, spec, "resize it, or compile the model with --shape")
        buffers = None if out is None else arguments.output_arrays(out, self.outputs)
        if buffers is not None:
            arguments.check_output_shapes(buffers, self._output_shapes, self._result_type.names)
            if arguments.usable_in_place(buffers, arrays):
                self._workspace.run(self._number, arrays, buffers)
                return self._result_type(buffers)
        results = [np.empty(shape, spec.dtype) for shape, spec in zip(self._output_shapes, self.outputs, strict=True)]
        self._workspace.run(self._number, arrays, results)
        for buffer, result in zip(buffers or (), results, strict=False):
            buffer[...] = result
        return self._result_type(buffers or results)

    def __reduce__(self) -> NoReturn:
        raise Error("a library can't be pickled; pass its path, and open it again")


class LibraryContext(LibrarySignature):
    """A library's main entry point and its signatures, over one state."""

    def __init__(self, engine: _Engine) -> None:
        super().__init__(workspace := _Workspace(engine), 0)
        described = engine.descriptor.signatures[: engine.descriptor.signature_count]
        named = {each.name.decode(): LibrarySignature(workspace, n) for n, each in enumerate(described) if each.name}
        self.signatures = MappingProxyType(Signatures(named))

    def reset(self) -> None:
        """Return the state to its first values."""
        self._workspace.reset()

    def close(self) -> None:
        self._workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Library(LibraryContext):
    """What `ulna.open_library` returns."""

    def __init__(self, path: str, threads: int) -> None:
        super().__init__(engine := _Engine(path, threads))
        self.threads = threads
        self.target: str = engine.descriptor.target().decode()
        """Which of the library's targets runs here."""
        self._workspaces: weakref.WeakSet[_Workspace] = weakref.WeakSet()

    def context(self) -> LibraryContext:
        """The same code and weights, with fresh state and working memory of its own."""
        context = LibraryContext(self._workspace.engine)
        self._workspaces.add(context._workspace)
        return context

    def close(self) -> None:
        """Release threads, code and memory, those of the contexts included."""
        for workspace in (*self._workspaces, self._workspace):
            workspace.close()


def open_library(path: str | os.PathLike[str], *, threads: int | None = None) -> Library:
    """Open a library from `ulna compile --shared`. It is machine code, so open only those that you trust.

    Args:
        path: The file that is there now is opened, even if an earlier one of that name is still open.
        threads: How many threads one run may use. By default, as many as this process has fast CPUs for.
    """
    count, _ = cpus.choose(threads, None)
    return Library(os.path.expanduser(checks.file_name(path, "path")), count)
