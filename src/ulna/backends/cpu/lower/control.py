"""Branches and loops, as jumps in the step table."""

from collections.abc import Sequence

from ulna.backends.cpu.lower.context import Context
from ulna.backends.cpu.lower.indexing import byte_offset, fetch
from ulna.backends.cpu.lower.movement import copied, copy
from ulna.backends.cpu.lower.nests import add_nest
from ulna.backends.cpu.program import Step
from ulna.backends.cpu.views import View
from ulna.ir import BOOL, INT64, Graph, Value
from ulna.jit.steps import JUMP, Jump
from ulna.ops import If, Scan, While, constant
from ulna.passes.expression import Encoding, ExpressionBuilder
from ulna.passes.formulas import Fault
from ulna.passes.fusion import Group


def _require(context: Context, builder: ExpressionBuilder, condition: int, otherwise: int) -> Step:
    """A step that returns the status `otherwise` unless the scalar `condition` holds."""
    term = builder.term("require", BOOL, condition, detail=int(otherwise))
    return add_nest(context, builder, term, View.dense((), Encoding(BOOL)))


def _jump_unless(context: Context, flag: View) -> Step:
    builder = context.expression()
    return _require(context, builder, builder.load(context.alias(flag.strided((), ()))), JUMP)


def _require_below(context: Context, counter: View, limit: int, otherwise: int) -> Step:
    builder = context.expression()
    below = builder.map("less", builder.load(context.alias(counter)), builder.data(limit, INT64))
    return _require(context, builder, below, otherwise)


def _counter(context: Context) -> View:
    return copied(context, constant(0, INT64))


def _repeat(context: Context, counter: View, leave: Step, start: int) -> None:
    """End a loop's round: count it and go back to `start`. The step `leave` comes out after this."""
    builder = context.expression()
    add_nest(
        context, builder, builder.map("add", builder.load(context.alias(counter)), builder.data(1, INT64)), counter
    )
    context.add(Jump(), 1, [], 10).target = start
    leave.target = context.position
    context.program.loops.append(range(start, context.position))


def _assign(context: Context, variables: Sequence[View], results: Sequence[View], like: Sequence[Value]) -> None:
    """All at once: a result may be a view of any of the variables."""
    buffers = {variable.buffer for variable in variables}
    sources = []
    for variable, result, value in zip(variables, results, like, strict=False):
        source = context.alias(result, value.storage)
        if result.buffer in buffers and not result.holds_the_same(variable):
            source = context.alias(copied(context, source), value.storage)
        sources.append(source)
    for variable, source in zip(variables, sources, strict=True):
        copy(context, source, variable)


def _variables(context: Context, initial: Sequence[Value], results: Sequence[Value]) -> list[View]:
    variables = [copied(context, value, context.natural(value)) for value in initial]
    context.views.update(zip(results, variables, strict=False))
    return variables


def branch(context: Context, group: Group, op: If) -> None:
    node = group.nodes[0]
    flag, *operands = map(context.view, node.inputs)
    outputs = [context.place(value) for value in node.outputs]

    def run(body: Graph) -> None:
        for value, result, output in zip(
            body.outputs, context.lower_body(context, body, operands), outputs, strict=True
        ):
            copy(context, context.alias(result, value.storage), output)

    to_otherwise = _jump_unless(context, flag)
    run(op.then)
    to_end = context.add(Jump(), 1, [], 10)
    to_otherwise.target = context.position
    run(op.otherwise)
    to_end.target = context.position


def loop(context: Context, group: Group, op: While) -> None:
    node, carried = group.nodes[0], len(op.body.outputs)
    variables, counter = _variables(context, node.inputs[:carried], node.outputs), _counter(context)
    operands, start = [*variables, *map(context.view, node.inputs[carried:])], context.position
    leave = _jump_unless(context, *context.lower_body(context, op.condition, operands))
    _require_below(context, counter, min(context.options.max_iterations, 2**62), Fault.ITERATIONS)
    _assign(context, variables, context.lower_body(context, op.body, operands), node.outputs)
    _repeat(context, counter, leave, start)


def _item(view: View) -> View:
    return view.strided(view.shape[1:], view.strides[1:])


def scan(context: Context, group: Group, op: Scan) -> None:
    node, end = group.nodes[0], op.carried + op.scanned
    variables, counter = _variables(context, node.inputs[: op.carried], node.outputs), _counter(context)
    stacks = [context.place(value) for value in node.outputs[op.carried :]]
    start = context.position
    leave = _require_below(context, counter, node.inputs[op.carried].shape[0], JUMP)

    items = []
    for sequence, item in zip(node.inputs[op.carried : end], op.body.inputs[op.carried : end], strict=True):
        builder, view = context.expression(), context.view(sequence)
        items.append(View.staggered(item.shape, context.natural(item)))
        if item.type.size:
            builder.define(
                item, fetch(context, builder, item, _item(view), byte_offset(context, builder, counter, view, 0))
            )
            add_nest(context, builder, builder.stored(item, items[-1].encoding), items[-1])

    results = context.lower_body(context, op.body, [*variables, *items, *map(context.view, node.inputs[end:])])
    for stack, result, item in zip(stacks, results[op.carried :], op.body.outputs[op.carried :], strict=True):
        if item.type.size:
            builder = context.expression()
            stored = builder.stored(context.alias(result, item.storage), stack.encoding)
            offset = byte_offset(context, builder, counter, stack, 0)
            add_nest(context, builder, builder.term("scatter", stack.dtype, offset, stored), _item(stack))
    _assign(context, variables, results, node.outputs)
    _repeat(context, counter, leave, start)
    context.program.count_repeats(node.inputs[op.carried].shape[0], start)
