"""A layer's matrix product with its epilogue, after the row sums that its weights' zero point may need."""

from dataclasses import replace
from functools import cache

import numpy as np

from ulna.backends.cpu.lower.lowering import Call, Lowering
from ulna.backends.cpu.lower.movement import copy
from ulna.backends.cpu.lower.tiled import Results
from ulna.backends.cpu.matmul.accumulation import AccumulationPlan
from ulna.backends.cpu.matmul.lowering import gemm_call
from ulna.backends.cpu.matmul.problem import ConstantWeights, Problem
from ulna.backends.cpu.views import View
from ulna.codegen.expression import Encoding, ExpressionBuilder
from ulna.extents import has_free, surely_equal
from ulna.ir import FLOAT32, INT32, Array, Shape
from ulna.jit.targets import Mac, has_matrix_unit

_MAX_SPARSE_DENSITY = 0.55
_SAMPLED_WEIGHTS = 16_384


def _row_sums(lowering: Lowering, problem: Problem, shape: Shape) -> View:
    """The sum of each row of x, as a product with a column of ones. The view broadcasts to the output's `shape`."""
    last, builder = len(shape) - 1, lowering.expression()
    groups = shape[last] // problem.channels
    sums = View.dense((*shape[:last], groups), Encoding(INT32))
    column = np.ones((1, problem.runs.count * problem.runs.length, 1), np.int8)
    ones = ConstantWeights(lambda: column, lambda _, pack: pack())
    results = Results.of(lowering, builder, builder.term("input", INT32), sums, np.zeros(1, INT32))
    lowering.add(*gemm_call(lowering, replace(problem, weights=ones, channels=1, node=None), results))
    if groups == 1:
        return sums
    for_each_channel = View.dense(shape, Encoding(INT32))
    copy(lowering, lowering.alias(sums.split(last, groups)), for_each_channel.split(last, groups))
    return for_each_channel


def _density(matrix: Array) -> Array:
    """The share that isn't zero, from some of the columns."""
    sample = matrix[0, :, :: max(matrix.size // _SAMPLED_WEIGHTS, 1) | 1]
    return np.asarray(np.count_nonzero(sample) / sample.size)


def _call(lowering: Lowering, problem: Problem, results: Results) -> Call:
    """Of the sparse kernel where that pays. Free rows may turn out to be too few for it."""
    is_plain = problem.mac == Mac.plain(FLOAT32) and surely_equal(problem.groups, 1)
    is_fixed = not (has_free((problem.rows, problem.runs)) or lowering.shares_weights)
    if not (is_plain and is_fixed and isinstance(problem.weights, ConstantWeights)):
        return gemm_call(lowering, problem, results)
    weights = problem.weights._replace(matrix=cache(problem.weights.matrix))  # it may be costly to fold
    problem, density = replace(problem, weights=weights), weights.cache("density", lambda: _density(weights.matrix()))
    if density <= _MAX_SPARSE_DENSITY:
        from ulna.backends.cpu.matmul.sparse.lowering import sparse_call  # most models start sooner without it

        if call := sparse_call(lowering, problem, results, float(density)):
            return call
    return gemm_call(lowering, problem, results)


def add_matmul(lowering: Lowering, plan: AccumulationPlan, problem: Problem) -> None:
    row_sums = None
    if problem.has_constant_weights and (factors := plan.packed_zeros - plan.weight_zeros).any():
        row_sums = lowering.alias(_row_sums(lowering, problem, plan.group.output.shape))

    def corrected(builder: ExpressionBuilder, sums: int) -> int:
        if row_sums is None:
            return sums
        return builder.map("add", sums, builder.map("mul", builder.load(row_sums), builder.data(factors, INT32)))

    if has_matrix_unit(lowering.target):
        from ulna.backends.cpu.matmul.unit.lowering import add_on_unit  # other CPUs start sooner without it

        if add_on_unit(lowering, plan, problem, corrected):
            return
    builder = lowering.expression()
    results = plan.results(builder, corrected(builder, builder.term("input", plan.mac.accumulator)))
    lowering.add(*_call(lowering, problem, results), macs=plan.group.nodes[0].macs)
