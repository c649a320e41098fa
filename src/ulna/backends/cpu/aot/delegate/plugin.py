"""The functions that TFLite calls.

An interpreter offers the delegate each of its subgraphs in turn, the main one first. The delegate replaces all nodes
of an entry point's subgraph with one, which runs a signature of the library.
"""

from collections.abc import Sequence

import numpy as np

from ulna.backends.cpu.aot.delegate import abi, sessions
from ulna.backends.cpu.aot.delegate.identity import Identity, anchors
from ulna.backends.cpu.aot.delegate.messages import Messages
from ulna.backends.cpu.aot.delegate.subgraphs import Subgraph, entry_subgraphs
from ulna.backends.cpu.aot.entry_points import EntryPoint
from ulna.backends.cpu.aot.module import EXPLAIN, RUN, ObjectModule, Word, copy_bytes, element
from ulna.backends.cpu.aot.workspace import Workspace
from ulna.errors import UnsupportedError
from ulna.formats.tflite import schema
from ulna.ir import Shape, shape_text
from ulna.jit.language import Function
from ulna.jit.values import I32, I64, Pointer, Vec
from ulna.memory import aligned

_CREATE, _DESTROY = "tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate"

_THREAD_OPTIONS = ("number-of-threads", "num_threads")
"""Arm NN's name and TFLite's."""


def _int_array(shape: Shape) -> bytes:
    """A `TfLiteIntArray`."""
    return np.array([len(shape), *shape], np.int32).tobytes()


def _data(context: Pointer, tensor: int) -> Pointer:
    return (abi.tensor(context, tensor) + abi.Tensor.DATA).load_pointer()


class Delegate:
    def __init__(
        self, module: ObjectModule, name: str, file: bytes, entry_points: Sequence[EntryPoint], layout: Workspace
    ) -> None:
        if "linux" not in module.target.triple:
            raise UnsupportedError(f"delegates are for Linux and Android; for {module.target.triple}, use --shared")
        if module.pointer_bytes != 8:
            raise UnsupportedError("a delegate needs a 64-bit target: on Armv7, TFLite's ABI varies with its version")
        model = schema.Model.root(file)
        self._module, self._entry_points, self._layout = module, entry_points, layout
        self._messages = Messages(module, name)
        self._subgraphs, self._anchors = entry_subgraphs(model, entry_points), anchors(file, model)
        for subgraph in self._subgraphs:
            if self._anchors[subgraph.number] is None:
                raise UnsupportedError(
                    f"a delegate can't recognise subgraph {subgraph.number}, which has no named tensor and no weights"
                )
        self._identity = Identity(module, file)

    def emit(self) -> list[str]:
        """The result is the symbols to export."""
        sessions.emit_functions(self._module)
        self._emit_create(self._emit_offer())
        function = self._module.function(_DESTROY)
        (delegate,) = function.pointers(1)
        with function.when(~delegate.is_null()):
            sessions.release_latest(function, delegate)
            function.run("free", [delegate])
        function.leave()
        return [_CREATE, _DESTROY]

    # The delegate

    def _emit_create(self, offer: str) -> None:
        """Other options are ignored, so that a program may go on passing Arm NN's."""
        function = self._module.function(_CREATE)
        keys, values = function.pointers(2)
        count, _ = function.parameter(I64), function.pointers(1)
        delegate = function.call_for_pointer("calloc", [function.index(1), function.index(sessions.DELEGATE_BYTES)])
        with function.when(delegate.is_null()):
            function.leave(delegate)
        (delegate + abi.Delegate.PREPARE).store(function.symbol(offer))
        # With this flag TFLite doesn't first prepare its own kernels, some of which it could not give fixed shapes.
        (delegate + abi.Delegate.FLAGS).store(function.constant(abi.ALLOW_DYNAMIC_TENSORS, I64))
        count = function.index(count.cast(I32))  # LiteRT's Python passes an int, so the upper half is undefined
        with function.when(count > 0), function.loop(count) as option:
            key, value = (element(function, texts, option).load_pointer() for texts in (keys, values))
            for name in _THREAD_OPTIONS:
                known = function.symbol(self._module.string(name))
                with function.when(function.call("strcmp", [key, known], I32).equals(0)):
                    (delegate + sessions.ASKED_THREADS).store(function.call("atoi", [value], I32))
        function.leave(delegate)

    def _emit_offer(self) -> str:
        """`TfLiteDelegate.Prepare`."""
        function = self._module.private_function("delegate.offer")
        context, delegate = function.pointers(2)
        taken = {subgraph.number: subgraph for subgraph in self._subgraphs}
        for index, anchor in enumerate(self._anchors):
            if anchor:
                with function.when(self._identity.holds(function, context, anchor, in_full=index in taken)):
                    if index in taken:
                        self._take_over(function, context, delegate, taken[index])
                    function.leave(function.constant(abi.OK, I32))
        self._messages.decline(function, context, "it is not the file that this library was compiled from")
        return function.name

    def _take_over(self, function: Function, context: Pointer, delegate: Pointer, subgraph: Subgraph) -> None:
        plan = function.variable(function.null)
        abi.call(function, context, abi.Context.GET_EXECUTION_PLAN, [plan.slot]).equals(abi.OK).require(abi.ERROR)
        nodes = plan.get()
        is_whole = function.variable(nodes.load(I32).equals(subgraph.operators))
        with function.when(is_whole.get()), function.loop(subgraph.operators) as place:
            is_whole.set(is_whole.get() & ((nodes + 4 + place * 4).load(I32) < subgraph.operators))
        with function.when(~is_whole.get()):
            self._messages.fail(function, context, "another delegate has taken part of the model; apply this one first")

        starts_interpreter = subgraph is self._subgraphs[0]
        with function.when((delegate + sessions.LATEST).load_pointer().is_null() | starts_interpreter):
            unwanted = max(self._unwanted_offsets(each)[-1] for each in self._subgraphs)
            sessions.start(function, context, delegate, self._layout.size + unwanted, self._messages)
        registration = function.symbol(self._registration(subgraph))
        function.leave(abi.replace_nodes(function, context, registration, nodes, delegate))

    # Nodes

    def _registration(self, subgraph: Subgraph) -> str:
        functions = [sessions.JOIN, sessions.LEAVE, self._emit_prepare(subgraph), self._emit_invoke(subgraph)]
        words: list[Word] = [*functions, 0, abi.BUILTIN_DELEGATE, self._module.string("Ulna"), 1]
        return self._module.words([*words, *[0] * (abi.REGISTRATION_WORDS - len(words))])

    def _has_shape(self, function: Function, tensor: Pointer, shape: Shape) -> Vec:
        dims, wanted = (tensor + abi.Tensor.DIMS).load_pointer(), _int_array(shape)
        has_shape = function.variable(dims.load(I32).equals(len(shape)))
        with function.when(has_shape.get()):
            expected, size = function.symbol(self._module.literal(wanted)), function.index(len(wanted))
            has_shape.set(function.call("memcmp", [dims, expected, size], I32).equals(0))
        return has_shape.get()

    def _emit_prepare(self, subgraph: Subgraph) -> str:
        """Check the inputs' shapes, which a program can change, and set the outputs'."""
        function = self._module.private_function(f"node.prepare.{subgraph.number}")
        (context, _), entry_point = function.pointers(2), self._entry_points[subgraph.signature]
        sizes = {tensor: entry_point.state[key].nbytes for key, tensor in subgraph.variables.items()}
        for tensor, (name, value) in zip(subgraph.inputs, entry_point.inputs, strict=True):
            with function.when(~self._has_shape(function, abi.tensor(context, tensor), value.shape)):
                problem = f"input {name!r} must have shape {shape_text(value.shape)}; for another, compile with --shape"
                self._messages.fail(function, context, problem)
            sizes[tensor] = value.type.nbytes
        for output, (_name, value) in zip(subgraph.outputs, entry_point.outputs, strict=True):
            if output is not None:
                self._resize(function, context, output, value.shape)
                sizes[output] = value.type.nbytes
        for tensor, size in sizes.items():  # 4-bit tensors, say, are packed in TFLite and not here
            with function.when(~(abi.tensor(context, tensor) + abi.Tensor.BYTES).load(I64).equals(size)):
                self._messages.fail(function, context, f"tensor {tensor} is not stored as the library stores it")
        function.leave(function.constant(abi.OK, I32))
        return function.name

    def _resize(self, function: Function, context: Pointer, tensor: int, shape: Shape) -> None:
        contents = _int_array(shape)
        dims = function.call_for_pointer("malloc", [function.index(len(contents))])  # TFLite frees it
        (~dims.is_null()).require(abi.ERROR)
        copy_bytes(function, dims, function.symbol(self._module.literal(contents)), len(contents))
        status = abi.call(function, context, abi.Context.RESIZE_TENSOR, [abi.tensor(context, tensor), dims])
        status.equals(abi.OK).require(abi.ERROR)

    def _unwanted_offsets(self, subgraph: Subgraph) -> list[int]:
        """Where each output goes after the workspace, if it is unwanted, and then where they all end."""
        outputs = zip(subgraph.outputs, self._entry_points[subgraph.signature].outputs, strict=True)
        sizes = [aligned(value.type.nbytes) if tensor is None else 0 for tensor, (_, value) in outputs]
        return np.cumsum([0, *sizes]).tolist()

    def _emit_invoke(self, subgraph: Subgraph) -> str:
        function = self._module.private_function(f"node.invoke.{subgraph.number}")
        context, node = function.pointers(2)
        session = (node + abi.Node.USER_DATA).load_pointer()
        workspace, first_values = session + sessions.WORKSPACE, self._entry_points[subgraph.signature].state

        addresses = [_data(context, tensor) for tensor in subgraph.inputs]
        for output, offset in zip(subgraph.outputs, self._unwanted_offsets(subgraph), strict=False):
            addresses.append(workspace + (self._layout.size + offset) if output is None else _data(context, output))
        inputs = function.stack(len(addresses) * self._module.pointer_bytes)
        for position, address in enumerate(addresses):
            element(function, inputs, position).store(address)
        outputs = element(function, inputs, len(subgraph.inputs))

        variables = [
            (_data(context, tensor), workspace + self._layout.state_offsets[key], first_values[key].nbytes)
            for key, tensor in subgraph.variables.items()
        ]
        for theirs, ours, size in variables:
            copy_bytes(function, ours, theirs, size)
        pool = sessions.threads_for_run(function, context, session)
        status = function.call(RUN, [function.index(subgraph.signature), inputs, outputs, workspace, pool], I32)
        with function.when(status > 0):
            self._messages.fail(function, context, function.call_for_pointer(EXPLAIN, [status]))
        for theirs, ours, size in variables:
            copy_bytes(function, theirs, ours, size)
        function.leave(function.constant(abi.OK, I32))
        return function.name
