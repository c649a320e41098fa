"""Branches and loops, as jumps in the step table."""

from collections.abc import Sequence

from ulna.backends.cpu.lower.loop_nests import add_loop_nest
from ulna.backends.cpu.lower.lowering import Label, Lowering
from ulna.backends.cpu.lower.movement import copied, copy
from ulna.backends.cpu.lower.parts import Moving, each_part
from ulna.backends.cpu.views import View
from ulna.codegen.expression import Encoding, ExpressionBuilder
from ulna.codegen.formulas import Fault
from ulna.codegen.fusion import Group
from ulna.ir import BOOL, INT64, Graph, Value
from ulna.native.kernel import Jump
from ulna.native.steps import JUMP
from ulna.ops import If, Scan, ScanWhile, While, constant


def _require(lowering: Lowering, builder: ExpressionBuilder, condition: int, otherwise: Fault | Label) -> None:
    """A step that fails or jumps unless the scalar `condition` holds."""
    status, label = (JUMP, otherwise) if isinstance(otherwise, Label) else (int(otherwise), None)
    term = builder.term("require", BOOL, condition, detail=status)
    add_loop_nest(lowering, builder, term, View.dense((), Encoding(BOOL)), jumps_to=label)


def _jump(lowering: Lowering, label: Label) -> None:
    lowering.add(Jump(), 1, {}, 10, jumps_to=label)


def _jump_unless(lowering: Lowering, flag: View, label: Label) -> None:
    builder = lowering.expression()
    _require(lowering, builder, builder.load(lowering.alias(flag.strided((), ()))), label)


def _assign(lowering: Lowering, variables: Sequence[View], results: Sequence[View], like: Sequence[Value]) -> None:
    """All at once: a result may be a view of any of the variables."""
    buffers = {variable.buffer for variable in variables}
    sources = []
    for variable, result, value in zip(variables, results, like, strict=False):
        source = lowering.alias(result, value.storage)
        if result.buffer in buffers and not result.holds_the_same(variable):
            source = lowering.alias(copied(lowering, source), value.storage)
        sources.append(source)
    for variable, source in zip(variables, sources, strict=True):
        copy(lowering, source, variable)


def _variables(lowering: Lowering, initial: Sequence[Value], results: Sequence[Value]) -> list[View]:
    lowering.program.has_own_loops = True
    variables = [copied(lowering, value, lowering.natural(value)) for value in initial]
    lowering.views.update(zip(results, variables, strict=False))
    return variables


def branch(lowering: Lowering, group: Group, op: If) -> None:
    node = group.nodes[0]
    flag, *operands = map(lowering.view, node.inputs)
    outputs = [lowering.place(value) for value in node.outputs]

    def run(body: Graph) -> None:
        results = lowering.lower_body(lowering, body, operands)
        for value, result, output in zip(body.outputs, results, outputs, strict=True):
            copy(lowering, lowering.alias(result, value.storage), output)

    otherwise, done = Label(), Label()
    _jump_unless(lowering, flag, otherwise)
    run(op.then)
    _jump(lowering, done)
    lowering.bind(otherwise)
    run(op.otherwise)
    lowering.bind(done)


def _count_trip(lowering: Lowering, trips: View) -> None:
    """Add one to `trips`, and fail if it has reached the limit."""
    builder = lowering.expression()
    limit = builder.data(min(lowering.options.max_iterations, 2**62), INT64)
    _require(lowering, builder, builder.map("less", builder.load(lowering.alias(trips)), limit), Fault.ITERATIONS)
    builder = lowering.expression()
    add_loop_nest(
        lowering, builder, builder.map("add", builder.load(lowering.alias(trips)), builder.data(1, INT64)), trips
    )


def loop(lowering: Lowering, group: Group, op: While) -> None:
    node, carried = group.nodes[0], len(op.body.outputs)
    variables, trips = _variables(lowering, node.inputs[:carried], node.outputs), copied(lowering, constant(0, INT64))
    operands = [*variables, *map(lowering.view, node.inputs[carried:])]
    start, done = lowering.bind(Label()), Label()
    (goes_on,) = lowering.lower_body(lowering, op.condition, operands)
    _jump_unless(lowering, goes_on, done)
    _count_trip(lowering, trips)
    _assign(lowering, variables, lowering.lower_body(lowering, op.body, operands), node.outputs)
    _jump(lowering, start)
    lowering.bind(done)
    lowering.program.loops.append(range(start.position, done.position))


def _items(sequence: View) -> Moving:
    return Moving(sequence.strided(sequence.shape[1:], sequence.strides[1:]), sequence.strides[0])


def _as_wanted(lowering: Lowering, item: View, like: Value) -> View:
    """A scattered item is gathered once, so that no loop inside the body has to do it for each of its trips."""
    if item.is_dense and item.encoding == lowering.natural(like):
        return item
    gathered = View.staggered(item.shape, lowering.natural(like))
    copy(lowering, lowering.alias(item, like.storage), gathered)
    return gathered


def _trip(
    lowering: Lowering, body: Graph, variables: Sequence[View], operands: Sequence[View], rows: Sequence[View]
) -> None:
    """Run the body. Its first results are the new variables, and the others go to the `rows` of their stacks."""
    carried = len(variables)
    results = lowering.lower_body(lowering, body, [*variables, *operands], [*[None] * carried, *rows])
    for item, result, row in zip(body.outputs[carried:], results[carried:], rows, strict=True):
        copy(lowering, lowering.alias(result, item.storage), row)
    _assign(lowering, variables, results, body.outputs)


def scan(lowering: Lowering, group: Group, op: Scan) -> None:
    node, end = group.nodes[0], op.carried + op.scanned
    variables = _variables(lowering, node.inputs[: op.carried], node.outputs)
    sequences = [lowering.view(value) for value in node.inputs[op.carried : end]]
    stacks = [lowering.place(value) for value in node.outputs[op.carried :]]
    with each_part(lowering, sequences[0].shape[0], list(map(_items, [*sequences, *stacks]))) as parts:
        items, rows = parts.views[: op.scanned], parts.views[op.scanned :]
        items = [_as_wanted(lowering, *pair) for pair in zip(items, op.body.inputs[op.carried : end], strict=True)]
        _trip(lowering, op.body, variables, [*items, *map(lowering.view, node.inputs[end:])], rows)


def scan_while(lowering: Lowering, group: Group, op: ScanWhile) -> None:
    node = group.nodes[0]
    variables = _variables(lowering, node.inputs[: op.carried], node.outputs)
    stacks = [lowering.place(value) for value in node.outputs[op.carried :]]
    for stack, value in zip(stacks, node.outputs[op.carried :], strict=True):
        zeros = lowering.view(constant(0, value.dtype)).strided(stack.shape, (0,) * value.rank)
        copy(lowering, lowering.alias(zeros), stack)
    with each_part(lowering, op.trips, list(map(_items, stacks))) as parts:
        _jump_unless(lowering, variables[0], parts.end)
        _trip(lowering, op.body, variables, list(map(lowering.view, node.inputs[op.carried :])), parts.views)
