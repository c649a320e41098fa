"""Finding the layer at which two runs of a model diverge.

The candidate runs twice: as it is, and with every layer given the reference's inputs. In the second run a layer's
error is its own. What the first run adds to that is inherited.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ulna import checks
from ulna.errors import InputError
from ulna.files import PathLike
from ulna.frontend import ImportedModel, Key, Layer, Port
from ulna.ir import Array, TensorSpec, fits, is_float
from ulna.runtime import Model, load
from ulna.runtime.ports import kept_tensors
from ulna.tools.comparison.pairing import Outline, computed_tensors, counterparts
from ulna.tools.comparison.report import Comparison, Growth, LayerError
from ulna.tools.comparison.tensors import Tensor, differences, relative_error
from ulna.tools.inputs import InputOptions, Inputs, read_inputs
from ulna.tools.signatures import warn_of_other_signatures

FLOAT_TOLERANCE = 1e-4
LOWER_PRECISION_TOLERANCE = 0.01
QUANTIZATION_TOLERANCE = 0.05


def _all_tensors(imported: ImportedModel, options: Mapping[str, Any], arrays: Sequence[Array]) -> dict[Key, Tensor]:
    main = imported.main
    options = {name: value for name, value in options.items() if name != "rounding"}  # `imported` already has it
    with load(imported, **{**options, "keep": "all", "shapes": [array.shape for array in arrays]}) as model:
        results, keys = model.run(*arrays), [*(port.key for port in main.outputs), *kept_tensors(main, "all")]
        return dict(zip(keys, map(Tensor, model.outputs, results), strict=True))


def _isolated(imported: ImportedModel, fed: Mapping[Key, TensorSpec]) -> ImportedModel:
    """The model with an extra input for each tensor in `fed`, which layers read in its place."""
    main = imported.main
    ports = [Port(("fed", key), replace(spec, name=f"fed:{n}")) for n, (key, spec) in enumerate(fed.items())]
    layers = [
        replace(layer, inputs=tuple(("fed", key) if key in fed else key for key in layer.inputs))
        for layer in main.layers
    ]
    return ImportedModel(imported.format, replace(main, inputs=(*main.inputs, *ports), layers=tuple(layers)))


def _can_feed(layer: Layer, ours: Tensor, theirs: Tensor) -> bool:
    """Whether the reference's tensor may stand in for the output of the candidate's `layer`.

    Not if it holds wide integers, which are shapes and indices. Nor if the layer only dequantizes, since that is
    really part of the layer after it.
    """
    is_data = is_float(ours.spec.dtype) or ours.spec.quantization or ours.spec.dtype.itemsize <= 2
    return bool(is_data) and ours.array.shape == theirs.array.shape and not layer.kind.lower().startswith("dequantize")


def _layer_error(
    layer: Layer, want: Tensor, got: Tensor, alone: Tensor, tolerance: float | None, usual_tolerance: float
) -> LayerError:
    """`want` is from the reference, `got` from the candidate, and `alone` from it on the reference's inputs."""
    real, quantization = want.real, got.spec.quantization
    is_stored_alike = got.spec.storage == want.spec.storage
    gaps = differences(alone.real, real)
    own, steps = relative_error(gaps, real), None
    if quantization and gaps.size:
        steps = round(float(gaps.max() / quantization.scales.max()), 3)
    elif is_stored_alike and got.spec.dtype.kind in "iu" and got.spec.dtype.itemsize <= 2:
        steps = float(gaps.max(initial=0))
    if tolerance is not None:
        diverges = own > tolerance
    elif steps is not None and is_stored_alike:
        diverges = steps > 1
    else:
        diverges = own > usual_tolerance
    total = relative_error(differences(got.real, real), real)
    inherited = relative_error(differences(got.real, alone.real), real)
    return LayerError(layer.name, layer.kind, total, own, inherited, steps, diverges)


def _output_errors(reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> dict[str, float]:
    """Outputs are paired by name if the reference has all of the candidate's names, and otherwise in order."""
    by_name = {output.spec.name: output for output in reference}
    if all(output.spec.name in by_name for output in candidate):
        reference = [by_name[output.spec.name] for output in candidate]
    pairs = zip(reference, candidate, strict=False)
    return {got.spec.name: relative_error(differences(got.real, want.real), want.real) for want, got in pairs}


def _usual_tolerance(setups: Sequence[Mapping[str, Any]], are_two_files: bool) -> float:
    precisions = {setup.get("precision", "fp32") for setup in setups}
    if are_two_files:
        return QUANTIZATION_TOLERANCE
    if len(precisions) == 1:
        return FLOAT_TOLERANCE
    return QUANTIZATION_TOLERANCE if "int8" in precisions else LOWER_PRECISION_TOLERANCE


def _growth(writers: Mapping[Key, Layer], errors: Mapping[Key, LayerError], limit: float) -> Growth | None:
    if not (past := [error.layer for error in errors.values() if error.total > limit]):
        return None
    carried: dict[Key | None, float] = {}
    rises = []
    for key, layer in writers.items():
        before = max(carried.get(source, 0) for source in layer.inputs)
        carried[key] = errors[key].total if key in errors else before
        rises.append(Growth(past[0], layer.name, before, carried[key]))
    return max(rises, key=lambda rise: rise.after - rise.before if rise.after > rise.before else 0)


def _shared_inputs(
    models: Sequence[Model], inputs: Inputs | None, options: InputOptions | None
) -> tuple[list[list[Array]], dict[str, str]]:
    """The same real numbers for both models. If one is quantized it prepares them, since it knows their range."""
    leader = max(models, key=lambda model: any(spec.quantization for spec in model.inputs))
    feed = read_inputs(leader, inputs, options)
    wanted = [[spec.shape for spec in model.inputs] for model in models]
    given = [array.shape for array in feed.arrays]
    if wanted[0] != wanted[1] and not all(len(each) == len(given) and all(map(fits, given, each)) for each in wanted):
        raise InputError(
            f"the two models take different inputs, {wanted[0]} and {wanted[1]}, so they can't be compared"
        )
    tensors = list(map(Tensor, leader.inputs, feed.arrays))
    return [[x.stored_as(spec) for x, spec in zip(tensors, model.inputs, strict=True)] for model in models], feed.notes


def _keywords(given: Mapping[str, Any] | None, name: str) -> Mapping[str, Any]:
    keywords = checks.by_name(given, name)
    for keyword in keywords:
        checks.one_of(keyword, load.__kwdefaults__ or (), f"each keyword in {name}")
    return keywords


def compare(
    source: PathLike | bytes,
    other: PathLike | bytes | None = None,
    inputs: Inputs | None = None,
    *,
    reference: Mapping[str, Any] | None = None,
    candidate: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    options: InputOptions | None = None,
) -> Comparison:
    """Compare `source` as the reference with `other`, or with itself, as the candidate.

    `reference` and `candidate` are keywords for `ulna.load`. The reference runs on CpuRef unless it names backends.
    A layer diverges if its own error is over `tolerance`. The default is one quantization step, or a
    relative error that suits the two runs.
    """
    setups = [{"backends": ["CpuRef"], **_keywords(reference, "reference")}, _keywords(candidate, "candidate")]
    tolerance = None if tolerance is None else checks.amount(tolerance, "tolerance")
    with load(source, **setups[0]) as first, load(source if other is None else other, **setups[1]) as second:
        models = first, second
        arrays, notes = _shared_inputs(models, inputs, options)
        results = [model.run(*own) for model, own in zip(models, arrays, strict=True)]
        outputs = [list(map(Tensor, model.outputs, result)) for model, result in zip(models, results, strict=True)]
        files = [model.imported for model in models]
    warn_of_other_signatures(files[1])
    want, got = map(_all_tensors, files, setups, arrays)
    writers = computed_tensors(files[1].main)
    pairs = counterparts(Outline(files[0].main, want), Outline(files[1].main, got))

    fed = {
        key: replace(got[key].spec, shape=got[key].array.shape)
        for key, twin in pairs.items()
        if _can_feed(writers[key], got[key], want[twin])
    }
    given = [*arrays[1], *(want[pairs[key]].stored_as(spec) for key, spec in fed.items())]
    alone = _all_tensors(_isolated(files[1], fed), setups[1], given)

    usual = _usual_tolerance(setups, are_two_files=other is not None)
    errors = {
        key: _layer_error(layer, want[pairs[key]], got[key], alone[key], tolerance, usual)
        for key, layer in writers.items()
        if key in pairs
    }
    layers = list(errors.values())
    is_quantized = any(layer.own_steps is not None for layer in layers)
    usual_at_outputs = QUANTIZATION_TOLERANCE if is_quantized else usual
    limit = usual_at_outputs if tolerance is None else tolerance
    return Comparison(
        layers=layers,
        outputs=_output_errors(*outputs),
        first_divergence=next((layer.layer for layer in layers if layer.diverges), None),
        unmatched=[layer.name for key, layer in writers.items() if key not in pairs],
        inputs=notes,
        limit=limit,
        growth=_growth(writers, errors, limit),
    )
