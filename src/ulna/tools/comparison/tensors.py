"""The tensors of a run, and how far one is from another."""

from dataclasses import dataclass

import numpy as np

from ulna.ir import Array, TensorSpec


@dataclass(frozen=True)
class Tensor:
    spec: TensorSpec
    array: Array

    @property
    def real(self) -> Array:
        real = self.spec.storage.decode(self.array)
        return real if real.dtype.kind in "OSUc" else real.astype(np.float64)

    def stored_as(self, spec: TensorSpec) -> Array:
        return self.array if spec.storage == self.spec.storage else spec.quantize(self.real)


def differences(got: Array, want: Array) -> Array:
    """Absolute differences. They are 0 between equal infinities or two NaNs, and infinite if only one is NaN."""
    if got.shape != want.shape:
        return np.array([np.inf])
    if want.dtype.kind in "OSU":
        return (got != want).astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(got - want)
    are_same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(are_same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def relative_error(gaps: Array, reference: Array) -> float:
    """The root mean square of `gaps`, over that of the reference's finite elements unless those are all 0."""
    if not gaps.size:
        return 0.0
    finite = np.abs(reference[np.isfinite(reference)]) if reference.dtype.kind in "fc" else np.ones(1)
    with np.errstate(over="ignore"):
        reference_power = np.mean(finite**2) if finite.any() else 1
        return float(np.sqrt(np.mean(gaps**2) / reference_power))
