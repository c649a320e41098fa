"""How time grows with the batch and with the size of the picture."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.engines import Shapes, home_engine
from benchmarks.samples import concrete_shape

BATCHES = (1, 4, 16, 64)
SIDES = (160, 320, 640, 1024)


def sizes(path: Path) -> Iterator[tuple[str, Shapes]]:
    """A label and input shapes for each size to try. There are none for a model without free dimensions."""
    ports = home_engine(path)(path).inputs
    if any(len(port.shape) == 4 and None in port.shape[1:] for port in ports):
        for side in SIDES:
            yield f"{side}×{side}", {port.name: concrete_shape(port, side=side) for port in ports}
    if any(port.shape[:1] == (None,) for port in ports):
        for batch in BATCHES:
            yield f"batch {batch}", {port.name: concrete_shape(port, batch=batch) for port in ports}
