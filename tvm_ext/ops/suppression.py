"""Non-maximum suppression.

A detector keeps a few of thousands of boxes, so nothing is sorted. The candidates above the floor
enter a tournament, which gives up the best one after another until enough are kept.
"""

from dataclasses import dataclass

from tvm import tirx

from tvm_ext.ops import serial
from tvm_ext.ops.array import Array, iota, where
from tvm_ext.support import scalar
from tvm_ext.support.code import Code, Index, Ref

#: A candidate's key is its score, and below that its place, counted down so that the first wins.
_PLACES = 2**32
_GONE = tirx.min_value("int64")


@dataclass(frozen=True)
class Suppression:
    """A box goes if its intersection over union with a kept one of its class is over a threshold.

    With `at_overlap`, it goes at that threshold too. With `best`, only so many of an image's boxes
    are wanted, and they come by their scores rather than class by class.
    """

    at_overlap: bool = False
    best: int | None = None

    def __call__(
        self, corners: Array, scores: Array, limit: Array, overlap: Array, floor: Array
    ) -> list[Array]:
        """Of boxes [batch, box, 4] by scores [batch, class, box] over `floor`, `limit` to a class.

        Returns rows of (batch, class, box), and how many of them are defined.
        """
        batches, classes, boxes = scores.shape
        most = boxes
        if limit.is_constant and isinstance(boxes, int):
            most = min(max(int(limit.known().item()), 1), boxes)
        numbers = (limit.astype("int64"), overlap, floor.astype("float32"))
        inputs = [corners, scores.astype("float32"), *(each.reshape(1) for each in numbers)]
        rows = batches * (classes * most if self.best is None else self.best)
        return serial.kernel(
            "suppress", self._write, inputs, [((rows, 3), "int64"), ((1,), "int64")]
        )

    def _write(self, code: Code, corners: Ref, scores: Ref, *refs: Ref) -> None:
        limit, overlap, floor, rows, count = refs
        batches, classes, boxes = scores.shape
        # The classes that compete in one tournament.
        together = 1 if self.best is None else classes
        tournament = _Tournament(code, together * boxes)
        kept = _Kept(code, boxes if self.best is None else self.best, corners.dtype)
        count[0] = 0
        with code.loop(batches) as batch, code.loop(classes // together) as group:
            tournament.enter(scores, batch, group * together, together, floor[0])
            of_class = code.vector(together, lambda _: code.index(0), "int64")
            kept.size[0] = 0
            wanted = limit[0] if self.best is None else self.best
            with code.repeating(tirx.all(tournament.goes_on, kept.size[0] < wanted)):
                place = tournament.take()
                kind, box = code.let(place // boxes), code.let(place % boxes)
                with code.when(of_class[kind] < limit[0]):
                    sides = [corners[batch, box, at] for at in range(4)]
                    low = [code.let(tirx.min(sides[at], sides[at + 2])) for at in (0, 1)]
                    high = [code.let(tirx.max(sides[at], sides[at + 2])) for at in (0, 1)]
                    rivals = kept.rivals(kind, [*low, *high], overlap[0], self.at_overlap)
                    with code.when(rivals == 0):
                        kept.add(kind, [*low, *high])
                        of_class[kind] = of_class[kind] + 1
                        for column, value in enumerate((batch, group * together + kind, box)):
                            rows[count[0], column] = value
                        count[0] = count[0] + 1


def zero_padded(rows: Array, count: Array) -> Array:
    """The results of a `Suppression`, with zeros for the rows that are not defined."""
    return where((iota(rows.shape[0]) < count).unsqueeze(1), rows, 0)


class _Tournament:
    """A binary tree of n keys: they lie from n on, and node i has the larger of 2i and 2i + 1."""

    def __init__(self, code: Code, most: Index) -> None:
        self._code, self._tree = code, code.scratch([2 * most + 2], "int64")
        self._size, self._node = code.scratch([1], "int64"), code.scratch([1], "int64")

    def enter(
        self, scores: Ref, batch: Index, first: Index, classes: Index, floor: tirx.Expr
    ) -> None:
        """Start again, with the scores of these classes that are over `floor`."""
        code, tree, size, node = self._code, self._tree, self._size, self._node
        boxes, floor = scores.shape[2], code.let(floor)
        size[0], tree[1] = 0, _GONE
        with code.loop(classes) as kind, code.loop(boxes) as box:
            size[0] = size[0] + (scores[batch, first + kind, box] > floor).astype("int64")
        node[0] = size[0]
        with code.when(size[0] > 0), code.loop(classes) as kind, code.loop(boxes) as box:
            score = code.let(scores[batch, first + kind, box])
            with code.when(score > floor):
                key = scalar.sort_key(score, False).astype("int64") * _PLACES
                tree[node[0]] = key + (_PLACES - 1 - (kind * boxes + box))
                node[0] = node[0] + 1
        with code.loop(size[0] - 1) as step:
            self._play(size[0] - 1 - step)

    @property
    def goes_on(self) -> tirx.Expr:
        return self._tree[1] != _GONE

    def take(self) -> tirx.Expr:
        """Remove the best, and give its place."""
        code, tree, node = self._code, self._tree, self._node
        best = code.scratch([1], "int64")
        best[0], node[0] = tree[1], 1
        with code.repeating(node[0] < self._size[0]):
            node[0] = 2 * node[0] + (tree[2 * node[0]] != best[0]).astype("int64")
        tree[node[0]] = _GONE
        with code.repeating(node[0] > 1):
            node[0] = node[0] // 2
            self._play(node[0])
        return _PLACES - 1 - best[0] % _PLACES

    def _play(self, node: tirx.Expr) -> None:
        self._tree[node] = tirx.max(self._tree[2 * node], self._tree[2 * node + 1])


class _Kept:
    """The boxes so far, a row for each side, so that LLVM compares a vector of them at once."""

    def __init__(self, code: Code, most: Index, dtype: str) -> None:
        self._code, self.size = code, code.scratch([1], "int64")
        self._sides, self._kinds = code.scratch([4, most], dtype), code.scratch([most], "int32")

    def add(self, kind: tirx.Expr, box: list[tirx.Expr]) -> None:
        for at, side in enumerate(box):
            self._sides[at, self.size[0]] = side
        self._kinds[self.size[0]] = kind
        self.size[0] = self.size[0] + 1

    def rivals(
        self, kind: tirx.Expr, box: list[tirx.Expr], overlap: tirx.Expr, at_overlap: bool
    ) -> tirx.Expr:
        """How many of that class overlap `box` too much."""
        code, zero = self._code, tirx.const(0, self._sides.dtype)
        found, overlap = code.scratch([1], "int32"), code.let(overlap)

        def shared(one: list[tirx.Expr], other: list[tirx.Expr]) -> tirx.Expr:
            height, width = (
                tirx.min(one[at + 2], other[at + 2]) - tirx.max(one[at], other[at]) for at in (0, 1)
            )
            return tirx.max(height, zero) * tirx.max(width, zero)

        found[0] = 0
        with code.loop(self.size[0]) as earlier:
            rival = [self._sides[at, earlier] for at in range(4)]
            both = code.let(shared(box, rival))
            share = tirx.Select(
                both > zero, both / (shared(box, box) + shared(rival, rival) - both), zero
            )
            too_much = share >= overlap if at_overlap else share > overlap
            is_rival = tirx.all(too_much, self._kinds[earlier] == kind.astype("int32"))
            found[0] = found[0] + is_rival.astype("int32")
        return found[0]
