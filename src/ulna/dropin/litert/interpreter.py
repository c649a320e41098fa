"""The interpreter and its signature runners."""

from __future__ import annotations

import enum
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulna.dropin.litert.delegate import Delegate
from ulna.dropin.litert.details import FileTensors
from ulna.dropin.litert.errors import InterpreterRuntimeError, InterpreterValueError
from ulna.errors import Error, UnsupportedError
from ulna.formats.tflite import schema
from ulna.ir import Array, Shape, fits, shape_text
from ulna.runtime import Model, Signature, load
from ulna.runtime.ports import kept_tensors


class OpResolverType(enum.Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def _load_exactly(content: bytes, **keywords: Any) -> Model:
    """With the bits of the reference kernels, unless one of the model's layers has no exact form."""
    try:
        return load(content, rounding="tflite", **keywords)
    except UnsupportedError as refusal:
        model = load(content, **keywords)
        warnings.warn(f"each quantized layer may be a level from LiteRT's reference kernel: {refusal}", stacklevel=3)
        return model


class Interpreter:
    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: enum.Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        """The last five tune LiteRT's own delegates and memory, and change no answer."""
        if (model_path is None) == (model_content is None):
            raise InterpreterValueError("give either model_path or model_content")
        self._keywords: dict[str, Any] = {"threads": None if num_threads in (None, -1) else num_threads}
        for delegate in experimental_delegates or ():
            if not isinstance(delegate, Delegate):
                raise InterpreterValueError("a delegate must come from ulna.dropin.litert.load_delegate")
            self._keywords |= delegate.keywords
        if wants_reference := experimental_op_resolver_type.name == "BUILTIN_REF":
            self._keywords["backends"] = ["CpuRef"]
        self._keep = "all" if experimental_preserve_all_tensors else None
        try:
            content = bytes(model_content or b"") if model_path is None else Path(model_path).read_bytes()
            if content[4:8] != b"TFL3":
                raise Error("the model is not a TFLite file; ulna.load reads other formats")
            read = _load_exactly if wants_reference else load
            self._model: Model = read(content, keep=self._keep, **self._keywords)
            for drawing in filter(None, (delegate.drawing for delegate in experimental_delegates or ())):
                from ulna.tools.conversion import convert

                convert(self._model, drawing, format="dot")
        except (Error, OSError) as error:
            raise InterpreterValueError(str(error)) from None
        self._file, main = FileTensors(content), self._model.imported.main
        graph = self._file.model.subgraphs[0]
        self._output_indices = graph.outputs
        results = [*graph.outputs, *(kept_tensors(main, "all") if self._keep else ())]
        self._places = {index: place for place, index in enumerate(results)}
        """Where each tensor that a run gives is in its result."""
        self._shapes = {index: port.stored_shape or () for index, port in zip(graph.inputs, main.inputs, strict=True)}
        self._variables = {key[2]: key for key in main.state if isinstance(key, tuple) and key[:2] == ("variable", 0)}
        """By index, the keys of the tensors that hold recurrent layers' state."""
        self._latest_planned: tuple[list[Shape], list[tuple[int | None, ...]]] | None = None
        """Shapes of the inputs, and those of the outputs for them."""
        self._inputs: dict[int, Array] = {}
        self._results: tuple[Array, ...] = ()
        self._inner: dict[tuple[int, int], Array] = {}
        """By subgraph and index, the inputs and outputs of the other subgraphs' latest calls."""
        self._allocated = False

    def allocate_tensors(self) -> None:
        if self._allocated:
            return
        self._reload_to_fit(self._model, list(self._shapes.values()))
        self._model.reset()
        for spec, (index, shape) in zip(self._model.inputs, self._shapes.items(), strict=True):
            if index not in self._inputs or self._inputs[index].shape != shape:
                tensor = self._file.tensor(index)
                is_stored = tensor.is_constant and tensor.shape == shape
                self._inputs[index] = tensor.value.data.copy() if is_stored else np.zeros(shape, spec.dtype)
        self._results, self._allocated = (), True

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        if input_index not in self._shapes:
            raise InterpreterValueError(f"tensor {input_index} is not one of the inputs, {list(self._shapes)}")
        shape, declared = tuple(map(int, tensor_size)), self._file.tensor(input_index).extents
        if len(shape) != len(declared) or min(shape, default=0) < 0 or (strict and not fits(shape, declared)):
            raise InterpreterRuntimeError(
                f"input {input_index} is {shape_text(declared)}, so it can't be {list(shape)}"
            )
        self._allocated &= shape == self._shapes[input_index]
        self._shapes[input_index] = shape

    def set_tensor(self, tensor_index: int, value: ArrayLike) -> None:
        buffer, array = self._inputs.get(tensor_index), np.asarray(value)
        if buffer is None:
            buffer = self._variable(tensor_index)
        if buffer is None or not self._allocated:
            raise InterpreterValueError(
                f"tensor {tensor_index} is no input or variable, or allocate_tensors() must be called"
            )
        if array.shape != buffer.shape or (array.dtype != buffer.dtype and buffer.dtype != object):
            wanted, given = (f"{list(x.shape)} {x.dtype}" for x in (buffer, array))
            raise InterpreterValueError(f"input {tensor_index} must be {wanted}, not {given}")
        buffer[...] = array

    def invoke(self) -> None:
        if not self._allocated:
            raise InterpreterRuntimeError("call allocate_tensors() before invoke()")
        try:
            self._results = tuple(self._model.run(*self._inputs.values()))
        except Error as error:
            raise InterpreterRuntimeError(str(error)) from None

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        if (latest := self._inner.get((subgraph_index, tensor_index))) is not None:
            return latest.copy()
        return (self._constant(tensor_index, subgraph_index) if subgraph_index else self._view(tensor_index)).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor without copying it."""
        return lambda: self._view(tensor_index)

    def reset_all_variables(self) -> None:
        self._model.reset()

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._file.details(index, shape=shape) for index, shape in self._shapes.items()]

    def get_output_details(self) -> list[dict[str, Any]]:
        shapes = (
            [y.shape for y in self._results[: len(self._output_indices)]]
            if self._results
            else self._planned_output_shapes()
        )
        return [self._file.details(i, shape=shape) for i, shape in zip(self._output_indices, shapes, strict=True)]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        if subgraph_index not in range(len(self._file.model.subgraphs)):
            raise InterpreterValueError(f"the model has no subgraph {subgraph_index!r}")
        edges = {} if subgraph_index else {d["index"]: d for d in self.get_input_details() + self.get_output_details()}
        count = len(self._file.model.subgraphs[subgraph_index].tensors)
        return [edges.get(index) or self._file.details(index, subgraph_index) for index in range(count)]

    def num_subgraphs(self) -> int:
        return len(self._file.model.subgraphs)

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        """This and the next two are private in LiteRT as well, but tools that inspect models call them."""
        return self._file.details(tensor_index, subgraph_index, self._shape(tensor_index, subgraph_index))

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return self._file.operators()

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            table.signature_key: {
                "inputs": {x.name: x.tensor_index for x in table.inputs},
                "outputs": {y.name: y.tensor_index for y in table.outputs},
            }
            for table in self._file.model.signature_defs
        }

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(x.name for x in each.inputs), "outputs": sorted(y.name for y in each.outputs)}
            for key, each in self._model.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._model.signatures)
        if signature_key not in keys and not (signature_key is None and len(keys) == 1):
            raise InterpreterValueError(f"the model's signatures are {keys}, so {signature_key!r} picks none")
        return SignatureRunner(self, signature_key or keys[0])

    def _call(self, table: schema.SignatureDef, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Run a signature. As in LiteRT, its inputs and outputs stay in their tensors."""
        signature, subgraph = self._model.signatures[table.signature_key], table.subgraph_index
        arrays = [inputs[spec.name] for spec in signature.inputs]
        if self._reload_to_fit(signature, list(map(np.shape, arrays))):
            signature = self._model.signatures[table.signature_key]
        given = {x.tensor_index: array for x, array in zip(table.inputs, arrays, strict=True)}
        is_main = not subgraph and given.keys() == self._shapes.keys()
        if is_main and all(y.tensor_index in self._places for y in table.outputs):
            self._results = tuple(self._model.run(*(given[index] for index in self._shapes)))
            self._inputs = {
                i: np.array(given[i], x.dtype) for i, x in zip(self._shapes, self._model.inputs, strict=True)
            }
            self._shapes, self._allocated = {index: x.shape for index, x in self._inputs.items()}, True
            results = [self._results[self._places[y.tensor_index]] for y in table.outputs]
        else:
            results = list(signature.run(*arrays))
            tensors = given | {y.tensor_index: array for y, array in zip(table.outputs, results, strict=True)}
            self._inner |= {(subgraph, index): np.array(array) for index, array in tensors.items()}
        return {spec.name: array.copy() for spec, array in zip(signature.outputs, results, strict=True)}

    def _shape(self, index: int, subgraph: int) -> Shape | None:
        """Of an input or output, after the latest call."""
        latest = self._inner.get((subgraph, index))
        if not subgraph and self._results and index in self._places:
            latest = self._results[self._places[index]]
        if latest is not None:
            return latest.shape
        return None if subgraph else self._shapes.get(index)

    def _reload_to_fit(self, signature: Signature, shapes: Sequence[Shape]) -> bool:
        """Load the model again with every extent free, if `shapes` need that. Returns whether it did.

        LiteRT lets a program resize even the extents that a file fixes.
        """
        pairs = list(zip(shapes, signature.inputs, strict=True))
        if all(fits(shape, x.shape) for shape, x in pairs) or any(len(shape) != len(x.shape) for shape, x in pairs):
            return False
        model = self._model
        free = {x.name: [None] * len(x.shape) for each in (model, *model.signatures.values()) for x in each.inputs}
        self._model = load(model.imported, shapes=free, keep=self._keep, **self._keywords)
        model.close()
        return True

    def _planned_output_shapes(self) -> list[tuple[int | None, ...]]:
        """The outputs' shapes for the present inputs, where they can be told without a run."""
        shapes = list(self._shapes.values())
        if self._latest_planned is None or self._latest_planned[0] != shapes:
            try:
                self._reload_to_fit(self._model, shapes)
                self._latest_planned = shapes, self._model.output_shapes(shapes)[: len(self._output_indices)]
            except Error as error:
                raise InterpreterRuntimeError(str(error)) from None
        return self._latest_planned[1]

    def _variable(self, index: int) -> Array | None:
        key = self._variables.get(index) if self._allocated else None
        return None if key is None else self._model.variable(key)

    def _view(self, index: int) -> Array:
        if self._allocated and index in self._inputs:
            return self._inputs[index]
        if (variable := self._variable(index)) is not None:
            return variable
        if not self._results and self._allocated and index in self._output_indices:
            self._results = tuple(np.zeros(d["shape"], d["dtype"]) for d in self.get_output_details())
        place = self._places.get(index, len(self._results))
        return self._results[place] if place < len(self._results) else self._constant(index, 0)

    def _constant(self, index: int, subgraph: int) -> Array:
        try:
            if (tensor := self._file.tensor(index, subgraph)).is_constant:
                return tensor.value.data
        except Error:
            raise InterpreterValueError(f"the model has no tensor {index}") from None
        raise InterpreterValueError(
            f"tensor {index} has no value: call allocate_tensors(), and for a tensor between layers pass "
            "experimental_preserve_all_tensors=True and call invoke()"
        )


class InterpreterWithCustomOps(Interpreter):
    def __init__(self, custom_op_registerers: object = None, **options: Any) -> None:
        """The registerers are C functions for LiteRT. Ulna has its own custom operators, and names any it lacks."""
        super().__init__(**options)


class SignatureRunner:
    """Called with inputs by name, it gives outputs by name."""

    def __init__(self, interpreter: Interpreter, key: str) -> None:
        self._interpreter = interpreter
        self._table = next(table for table in interpreter._file.model.signature_defs if table.signature_key == key)
        self._names = [spec.name for spec in interpreter._model.signatures[key].inputs]

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, Array]:
        if inputs.keys() != set(self._names):
            raise InterpreterValueError(f"the signature's inputs are {self._names}, not {list(inputs)}")
        try:
            return self._interpreter._call(self._table, inputs)
        except Error as error:
            raise InterpreterValueError(str(error)) from None

    def _details(self, tensors: Sequence[Any]) -> dict[str, dict[str, Any]]:
        interpreter, subgraph = self._interpreter, self._table.subgraph_index
        return {
            x.name: interpreter._file.details(x.tensor_index, subgraph, interpreter._shape(x.tensor_index, subgraph))
            for x in tensors
        }

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return self._details(self._table.inputs)

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return self._details(self._table.outputs)
