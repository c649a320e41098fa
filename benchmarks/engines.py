"""Ulna and its peers behind one interface. Each engine is imported when it is first used."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Source: TypeAlias = Path | bytes
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Call: TypeAlias = Callable[[], object]

_ONNX_INTEGER_OPS = {"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "MatMulNBits", "QGemm"}


@dataclass(frozen=True)
class Port:
    """An input or output as a peer describes it. A `scale` of 0 means that it is not quantized."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    scale: float = 0.0
    zero_point: int = 0


def content(source: Source) -> bytes:
    return source if isinstance(source, bytes) else source.read_bytes()


class Engine(ABC):
    """A loaded model. The constructor raises whatever the engine raises for a file that it can't read."""

    name: ClassVar[str]

    @abstractmethod
    def __init__(self, source: Source, threads: int = 1, shapes: Shapes | None = None) -> None: ...

    @abstractmethod
    def run(self, *inputs: Array) -> list[Array]:
        """Fresh outputs, in the file's order."""

    @abstractmethod
    def calls(self, *inputs: Array) -> list[Call]:
        """The ordinary ways to get from these arrays to the result. The fastest is the one that is timed."""

    def reset(self) -> None:  # noqa: B027
        """Forget any state."""


class HomeEngine(Engine):
    """The engine that defines a format. With `reference=True` it runs its plainest kernels."""

    inputs: list[Port]
    outputs: list[Port]

    @abstractmethod
    def __init__(
        self, source: Source, threads: int = 1, shapes: Shapes | None = None, *, reference: bool = False
    ) -> None: ...

    @classmethod
    def yardstick(cls, source: Source) -> Engine:
        """An engine whose answers show how far right ones can lie from the reference's."""
        return cls(source)

    @property
    @abstractmethod
    def quantized(self) -> bool:
        """Whether the model's weights are integers."""


class Ulna(Engine):
    name = "Ulna"

    def __init__(self, source: Source, threads: int = 1, shapes: Shapes | None = None, **options: Any) -> None:
        import ulna

        self.model = ulna.load(source, backends=["CpuAcc"], threads=threads, shapes=shapes or None, **options)

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.model.graph.imported.walk())

    def run(self, *inputs: Array) -> list[Array]:
        return list(self.model.run(*inputs))

    def calls(self, *inputs: Array) -> list[Call]:
        run, x = self.model.run, inputs[0]
        return [(lambda: run(x)) if len(inputs) == 1 else (lambda: run(*inputs))]

    def reset(self) -> None:
        self.model.reset()


class LiteRT(HomeEngine):
    name = "LiteRT"

    def __init__(
        self, source: Source, threads: int = 1, shapes: Shapes | None = None, *, reference: bool = False
    ) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        self.interpreter = Interpreter(
            **({"model_content": source} if isinstance(source, bytes) else {"model_path": str(source)}),
            num_threads=threads,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO,
        )
        inputs, outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        self.inputs, self.outputs = list(map(self._port, inputs)), list(map(self._port, outputs))
        self._sources, self._results = [d["index"] for d in inputs], [d["index"] for d in outputs]
        self._shapes = [tuple(d["shape"]) for d in inputs]
        self._resize([(shapes or {}).get(d["name"], tuple(d["shape"])) for d in inputs])

    @staticmethod
    def _port(detail: dict[str, Any]) -> Port:
        shape = tuple(None if n < 0 else int(n) for n in detail["shape_signature"])
        return Port(detail["name"], shape, np.dtype(detail["dtype"]), *detail["quantization"])

    def _resize(self, shapes: Sequence[tuple[int, ...]]) -> None:
        for index, old, new in zip(self._sources, self._shapes, shapes, strict=True):
            if old != new:
                self.interpreter.resize_tensor_input(index, new)
        self._shapes = list(shapes)
        self.interpreter.allocate_tensors()

    @property
    def quantized(self) -> bool:
        return any(d["quantization_parameters"]["scales"].size for d in self.interpreter.get_tensor_details())

    def run(self, *inputs: Array) -> list[Array]:
        if (shapes := [x.shape for x in inputs]) != self._shapes:
            self._resize(shapes)
        for index, x in zip(self._sources, inputs, strict=True):
            self.interpreter.set_tensor(index, x)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(index) for index in self._results]

    def calls(self, *inputs: Array) -> list[Call]:
        interpreter, results = self.interpreter, self._results
        put, invoke, get = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor
        feeds = list(zip(self._sources, inputs, strict=True))
        views = [(interpreter.tensor(index), x) for index, x in feeds]
        result_views = [interpreter.tensor(index) for index in results]

        def by_copy() -> None:
            for index, x in feeds:
                put(index, x)
            invoke()
            for index in results:
                get(index)

        def by_view() -> None:
            for view, x in views:
                view()[...] = x
            invoke()
            for view in result_views:
                view()

        return [by_copy, by_view]

    def reset(self) -> None:
        self.interpreter.reset_all_variables()


class OnnxRuntime(HomeEngine):
    name = "ONNX Runtime"

    def __init__(
        self, source: Source, threads: int = 1, shapes: Shapes | None = None, *, reference: bool = False
    ) -> None:
        import onnxruntime as ort

        self._source = source
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
        if reference and self._op_types() & _ONNX_INTEGER_OPS:
            # Without VNNI its integer kernels saturate. The cure is a rewrite, which needs this level.
            options.add_session_config_entry("session.x64quantprecision", "1")
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        elif reference:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        self.inputs = list(map(self._port, self.session.get_inputs()))
        self.outputs = list(map(self._port, self.session.get_outputs()))

    @staticmethod
    def _port(argument: Any) -> Port:
        element = argument.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype("float32" if element == "float" else element if element in np.sctypeDict else object)
        return Port(argument.name, tuple(n if isinstance(n, int) else None for n in argument.shape), dtype)

    @classmethod
    def yardstick(cls, source: Source) -> Engine:
        """Its fast integer kernels are no measure: they equal the reference with VNNI, and saturate without."""
        nudged = cls.nudged(source)
        return cls(source) if nudged is source else cls(nudged, reference=True)

    @staticmethod
    def nudged(source: Source) -> Source:
        """A model that quantizes activations, with floats moved by one bit as another order of arithmetic would.

        That rounds a few values in a million to the next level, and later layers spread each such change.
        """
        import onnx

        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        nodes = model.graph.node
        floats = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
        if any(node.op_type in ("DynamicQuantizeLinear", "MatMulNBits") for node in nodes):
            chosen = [tensor for tensor in floats if len(tensor.dims) == 1]
        else:
            rounding = (node for node in nodes if node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")))
            scales = {name for node in rounding for name in node.input[1:]}
            chosen = [tensor for tensor in floats if tensor.name in scales]
        for tensor in chosen:
            moved = np.nextafter(onnx.numpy_helper.to_array(tensor), np.float32(np.inf))
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(moved), tensor.name))
        return model.SerializeToString() if chosen else source

    def _op_types(self) -> set[str]:
        import onnx

        return {node.op_type for node in onnx.load_from_string(content(self._source)).graph.node}

    @property
    def quantized(self) -> bool:
        return bool(self._op_types() & {*_ONNX_INTEGER_OPS, "DequantizeLinear"})

    def _feed(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {port.name: x for port, x in zip(self.inputs, inputs, strict=True)}

    def run(self, *inputs: Array) -> list[Array]:
        return self.session.run(None, self._feed(inputs))

    def calls(self, *inputs: Array) -> list[Call]:
        session, feed, names = self.session, self._feed(inputs), [port.name for port in self.outputs]
        binding, results = session.io_binding(), self.run(*inputs)
        for name, y in zip(names, results, strict=True):
            binding.bind_output(name, "cpu", 0, y.dtype.type, y.shape, y.ctypes.data)

        def bound() -> list[Array]:
            for name, x in feed.items():
                binding.bind_cpu_input(name, x)
            session.run_with_iobinding(binding)
            return results

        # Some files declare the wrong rank for an output, and ONNX Runtime then refuses to bind it.
        ranks_agree = all(len(port.shape) in (0, y.ndim) for port, y in zip(self.outputs, results, strict=True))
        return [lambda: session.run(names, feed), *([bound] if ranks_agree else [])]


class OpenVino(Engine):
    name = "OpenVINO"

    def __init__(self, source: Source, threads: int = 1, shapes: Shapes | None = None, precision: str = "f32") -> None:
        import openvino

        core = openvino.Core()
        model = core.read_model(source)
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        self.request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(self, *inputs: Array) -> list[Array]:
        return list(self.request.infer(list(inputs)).to_tuple())

    def calls(self, *inputs: Array) -> list[Call]:
        infer, arrays = self.request.infer, list(inputs)
        return [lambda: infer(arrays, share_inputs=True, share_outputs=True), lambda: infer(arrays, share_outputs=True)]

    def reset(self) -> None:
        self.request.reset_state()


ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Ulna, LiteRT, OnnxRuntime, OpenVino)}


def home_engine(source: Source) -> type[HomeEngine]:
    return LiteRT if content(source)[4:8] == b"TFL3" else OnnxRuntime
