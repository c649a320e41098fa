"""Non-max suppression.

Candidates are taken best first, and each is compared only with the picks so far. So the many that score too low to
be reached are never compared at all.
"""

from ulna.jit.language import Function, Module
from ulna.jit.values import F32, I32, I64, Pointer, Vec
from ulna.native.kernel import ADDRESS, NUMBER, SCALAR, Kernel, Layout
from ulna.records import record

TREE_BYTES_PER_BOX = 16
_GONE = -(2**63)
"""Less than any candidate's key."""


def _area(box: Vec) -> Vec:
    sides = box.part(2, 2) - box.part(0, 2)
    return sides.lane(0) * sides.lane(1)


def _overlap(first: Vec, second: Vec) -> Vec:
    low, high = first.part(0, 2).at_least(second.part(0, 2)), first.part(2, 2).at_most(second.part(2, 2))
    sides = (high - low).at_least(0)
    shared, areas = sides.lane(0) * sides.lane(1), (_area(first), _area(second))
    return ((areas[0] > 0) & (areas[1] > 0)).select(shared / (areas[0] + areas[1] - shared), shared.constant(0))


def _key(score: Vec, box: Vec) -> Vec:
    """Keys are in the order of their scores, and among equal scores an earlier box's is greater."""
    bits = score.unfused("fadd", 0).bitcast(I32)  # -0 becomes 0
    ordered = bits ^ ((bits >> 31) & (2**31 - 1))
    return (ordered.cast(I64) << 32) | (~box.cast(I64) & (2**32 - 1))


class _Tournament:
    """A binary tree whose nodes hold the greater of their children's keys.

    Node 1 is the root, node `n` has the children `2n` and `2n + 1`, and the nodes from `count` on are the leaves.
    """

    def __init__(self, function: Function, leaves: Pointer, count: Vec) -> None:
        """There must be room for as many keys again before the leaves."""
        self._function, self._nodes, self._count = function, leaves + count * -8, count
        with function.when(count > 1), function.loop(count, start=1) as from_the_end:
            self._play(count - from_the_end)

    def _key_at(self, node: Vec) -> Vec:
        return (self._nodes + node * 8).load(I64)

    def _play(self, node: Vec) -> None:
        (self._nodes + node * 8).store(self._key_at(node * 2).at_least(self._key_at(node * 2 + 1)))

    def take_best(self) -> Vec:
        """Remove the greatest key, and give its box."""
        function = self._function
        best, node = self._key_at(function.index(1)), function.variable(function.index(1))
        with function.forever() as stop_if:
            stop_if(node.get() >= self._count)
            left = node.get() * 2
            node.set(self._key_at(left).equals(best).select(left, left + 1))
        (self._nodes + node.get() * 8).store(function.constant(_GONE, I64))
        with function.forever() as stop_if:
            stop_if(node.get().equals(1))
            node.set(node.get() >> 1)
            self._play(node.get())
        return ~best.cast(I32)


@record
class Suppression:
    """An item is a share of the rows of scores, and has a tree of its own."""

    @property
    def layout(self) -> Layout:
        return {
            "boxes": ADDRESS,
            "scores": ADDRESS,
            "picks": ADDRESS,
            "trees": ADDRESS,
            "rows": NUMBER,
            "shares": NUMBER,
            "box_count": NUMBER,
            "pick_count": NUMBER,
            "min_score": SCALAR,
            "max_overlap": SCALAR,
        }

    def emit(self, module: Module, name: str) -> None:
        kernel = Kernel(module, name, self.layout)
        function = kernel.function
        boxes, scores, all_picks, trees = map(kernel.address, ("boxes", "scores", "picks", "trees"))
        rows, shares, box_count, pick_count = map(kernel.number, ("rows", "shares", "box_count", "pick_count"))
        min_score, max_overlap = kernel.scalar("min_score", F32), kernel.scalar("max_overlap", F32)

        def corners(box: Vec) -> Vec:
            return (boxes + function.index(box) * 16).load(F32, 4)

        def list_candidates(row: Vec, leaves: Pointer) -> Vec:
            count = function.variable(function.index(0))
            with function.loop(box_count) as box:
                score = (scores + (row * box_count + box) * 4).load(F32)
                with function.when(score >= min_score):
                    (leaves + count.get() * 8).store(_key(score, box))
                    count.set(count.get() + 1)
            return count.get()

        def survives(box: Vec, picks: Pointer, picked: Vec) -> Vec:
            place, own = function.variable(function.index(0)), corners(box)
            with function.forever() as stop_if:
                stop_if(place.get().equals(picked))
                stop_if(_overlap(corners((picks + place.get() * 4).load(I32)), own) > max_overlap)
                place.set(place.get() + 1)
            return place.get().equals(picked)

        with (
            function.loop(kernel.end, start=kernel.begin) as share,
            function.loop(rows, start=share, step=shares) as row,
        ):
            leaves = trees + (share * TREE_BYTES_PER_BOX + TREE_BYTES_PER_BOX // 2) * box_count
            count, picks = list_candidates(row, leaves), all_picks + row * pick_count * 4
            candidates = _Tournament(function, leaves, count)
            left, picked = function.variable(count), function.variable(function.index(0))
            with function.forever() as stop_if:
                stop_if(left.get().equals(0) | picked.get().equals(pick_count))
                box = candidates.take_best()
                left.set(left.get() - 1)
                (picks + picked.get() * 4).store(box)
                picked.set(picked.get() + function.index(survives(box, picks, picked.get())))
            with function.when(picked.get() < pick_count), function.loop(pick_count, start=picked.get()) as place:
                (picks + place * 4).store(function.constant(-1, I32))
        kernel.finish()
