"""What a comparison finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerError:
    """Errors are root mean squares, relative to that of the reference's tensor."""

    layer: str
    kind: str
    total: float
    own: float
    inherited: float
    own_steps: float | None
    """The layer's largest own error in steps of its quantization, if it has one."""
    diverges: bool


@dataclass(frozen=True)
class Growth:
    """How an error builds up through the layers."""

    first_past_limit: str
    """The first layer whose whole error, inherited and own, is past the limit."""
    steepest: str
    """The layer across which the error grows most: from `before` in its inputs to `after` in its output."""
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    layers: list[LayerError]
    outputs: dict[str, float]
    """The error of each output in an ordinary run, where layers are fused."""
    first_divergence: str | None
    unmatched: list[str]
    """The candidate's layers that have no counterpart in the reference."""
    inputs: dict[str, str]
    limit: float
    """The error past which an output is said to differ."""
    growth: Growth | None
    """Where the error grows, if any layer's is past the limit."""

    @property
    def verdict(self) -> str:
        if self.first_divergence is not None:
            return f"The first layer that diverges: {self.first_divergence}"
        if not self.layers:
            return "No layers could be compared."
        if not (differing := [name for name, error in self.outputs.items() if error > self.limit]):
            return "No layer diverges."
        fact = f"Output {differing[0]} is off by more than {self.limit:g}, though no layer diverges"
        if (growth := self.growth) is None:
            unmatched = ", or at the layers that were not compared" if self.unmatched else ""
            return f"{fact}. No layer's whole error is that large, so look at fused kernels{unmatched}."
        return (
            f"{fact}: small errors add up.\nThe error first passes {self.limit:g} at {growth.first_past_limit}\n"
            f"It grows most, from {growth.before:.2g} to {growth.after:.2g}, at {growth.steepest}"
        )
