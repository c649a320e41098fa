"""The order in which rules are tried."""

from collections.abc import Mapping, Sequence
from functools import partial

from ulna.ir import Graph, Node
from ulna.passes import (
    arithmetic,
    attention,
    blocks,
    complex_pairs,
    composites,
    folding,
    large_weights,
    layout,
    movement,
    patterns,
    phase,
    quantization,
    space_to_depth,
    windows,
)
from ulna.passes.half_precision import widen_halves
from ulna.passes.rewrite import Rewriter, Rule, run_passes

PASSES: Mapping[str, Sequence[Rule]] = {
    "tidy": [
        attention.spell_out,
        composites.decompose,
        complex_pairs.hoist_pairs,
        quantization.cancel_reinterprets,
        quantization.keep_quantized_through_movement,
        quantization.merge_dequantize,
        quantization.merge_converts,
        quantization.pad_in_own_storage,
        quantization.merge_quantize,
        arithmetic.drop_identity,
        arithmetic.simplify_power,
        arithmetic.bound_as_clamp,
        arithmetic.merge_clamps,
        arithmetic.drop_idle_clamp,
        movement.merge_reshapes,
        movement.merge_slices,
        movement.gather_as_slice,
        windows.whole_pool_as_reduce,
    ],
    "recognise": [
        arithmetic.drop_broadcast,
        patterns.recognise_standardize,
        patterns.recognise_keras_layer_norm,
        patterns.recognise_activation,
        patterns.recognise_softmax,
        phase.recognise_phase,
        windows.recognise_dilation,
    ],
    "layout": [
        movement.merge_reshapes,
        movement.merge_transposes,
        layout.sink_through_op,
        layout.sink_through_reshape,
        layout.unflatten_group_norm,
        layout.flatten_into_weights,
    ],
    "fold": [
        movement.transpose_as_reshape,
        movement.merge_reshapes,
        movement.merge_transposes,
        movement.merge_slices,
        layout.hoist_over_reshape,
        patterns.recognise_prelu,
        windows.fold_pad_into_conv,
        windows.fold_pad_into_pool,
        space_to_depth.fold_space_to_depth,
        windows.fold_crop_into_conv,
        windows.convolve_before_upsampling,
        windows.depthwise_as_scale,
        folding.fold_scale,
        folding.fold_shift,
        phase.guard_empty_bins,
        arithmetic.merge_clamps,
    ],
}
"""Each pass is one sweep. Rules that would undo each other are in different passes."""

_TIDY_WHEN_FUSING = {
    attention.spell_out: attention.spell_out_unusual,
    composites.decompose: composites.recognise_rescale,
}
FUSING_PASSES: Mapping[str, Sequence[Rule]] = {
    **PASSES,
    "tidy": [
        blocks.multiply_by_blocks,
        blocks.gather_from_blocks,
        *(_TIDY_WHEN_FUSING.get(rule, rule) for rule in PASSES["tidy"]),
    ],
    "recognise": [
        *PASSES["recognise"],
        patterns.recognise_rms_norm,
        attention.recognise_rotary,
        attention.recognise_attention,
    ],
    "layout": [composites.range_before_transpose, *PASSES["layout"]],
}
"""For a backend that takes `Attention`, `Rotary` and composite ops."""


def simplify(graph: Graph, passes: Mapping[str, Sequence[Rule]] = PASSES) -> Graph:
    """An equivalent graph in normal form, without repeated or dead nodes. `graph` is left as it is."""
    graph = widen_halves(graph)
    nodes = [_with_simple_bodies(node, passes) if node.op.bodies else node for node in graph.nodes]
    sweeps = {name: partial(_sweep, rules) for name, rules in passes.items()}
    graph = run_passes(Graph(graph.inputs, tuple(nodes), graph.outputs), sweeps)
    if large_weights.has_large_weights(graph.nodes):
        return run_passes(graph, {"cut up large weights": partial(_sweep, [large_weights.cut_up])})
    return graph


def _sweep(rules: Sequence[Rule], r: Rewriter) -> None:
    r.merge_repeats()  # rules match by identity, so they must see each expression only once
    r.sweep(rules)
    r.merge_repeats()


def _with_simple_bodies(node: Node, passes: Mapping[str, Sequence[Rule]]) -> Node:
    op = node.op.with_bodies([simplify(body, passes) for body in node.op.bodies])
    return Node(op, node.inputs, node.outputs, node.layers)
