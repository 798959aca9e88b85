"""Products of matrices that are both computed at run time, alone and within attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_ext.workloads import views
from tvm_ext.workloads.base import PLAIN, Operand, Workload, describe, text
from tvm_ext.workloads.epilogue import Epilogue
from tvm_ext.workloads.views import View


@dataclass(frozen=True)
class Matmul(Workload):
    """A result of `shape`, whose last two axes are rows and columns. Each sum has `depth` terms.

    The sums are multiplied by `scale`.
    """

    op: ClassVar[str] = "matmul"

    shape: tuple[int, ...]
    depth: int
    left_view: tuple[object, ...] = ()
    right_view: tuple[object, ...] = ()
    scale: float = 1.0
    epilogue: Epilogue = ()

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of products, and the rows and the columns of each."""
        *stack, rows, columns = (1, *self.shape)
        return math.prod(stack), rows, columns

    @property
    def left(self) -> View:
        return views.given(self.left_view, *self.sizes[:2], self.depth)

    @property
    def right(self) -> View:
        return views.given(self.right_view, self.sizes[0], self.depth, self.sizes[2])

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("left", (self.left.size,)), Operand("right", (self.right.size,))]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.shape)]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.depth

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        batch, rows, columns = self.sizes
        left = arrays[0][self.left.places((batch, rows, self.depth))]
        right = arrays[1][self.right.places((batch, self.depth, columns))]
        return self.scale * (left @ right).reshape(self.shape)

    def __str__(self) -> str:
        return f"{text(self.shape)} depth {self.depth}{describe(self)}"


@dataclass(frozen=True)
class Attention(Workload):
    """softmax(scale * query @ key.T, masked) @ value, for each of `heads`.

    `mask` is "add" for floats that are added to the scores; or "keep" or "hide" for booleans, where
    a hidden score is `fill`. With `diagonal`, query i sees only the keys up to i + diagonal.
    `zeroed` says which queries give all keys the weight 0: "empty", those whose scores are all
    -inf; "nan", those whose softmax is NaN; or "given", those that one more input marks.
    """

    op: ClassVar[str] = "attention"

    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float = 1.0
    mask: str = ""
    fill: float = -math.inf
    diagonal: int | None = None
    zeroed: str = ""
    #: By the names of `_shapes`; one that is left out is plain.
    views: tuple[tuple[str, tuple[object, ...]], ...] = ()

    @property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {
            "query": (self.queries, self.depth),
            "key": (self.keys, self.depth),
            "value": (self.keys, self.value_depth),
        }
        shapes |= {"mask": (self.queries, self.keys)} if self.mask else {}
        shapes |= {"zeroed": (self.queries, 1)} if self.zeroed == "given" else {}
        return shapes | {"out": (self.queries, self.value_depth)}

    def view(self, name: str) -> View:
        return views.given(dict(self.views).get(name, ()), self.heads, *self._shapes[name])

    @property
    def inputs(self) -> Sequence[Operand]:
        # Masks hide a key with a number that is too low for float16.
        added = "float32" if self.dtype == "float16" else ""
        dtypes = {"mask": added if self.mask == "add" else "bool", "zeroed": "bool"}
        return [
            Operand(name, (self.view(name).size,), PLAIN, dtypes[name])
            if name in dtypes
            else Operand(name, (self.view(name).size,))
            for name in list(self._shapes)[:-1]
        ]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", (self.view("out").size,))]

    @property
    def flops(self) -> int:
        return 2 * self.heads * self.queries * self.keys * (self.depth + self.value_depth)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        *places, result = (self.view(x).places((self.heads, *s)) for x, s in self._shapes.items())
        query, key, value, *rest = (each[at] for each, at in zip(arrays, places, strict=True))
        scores = self.scale * query @ key.swapaxes(1, 2)
        if self.mask == "add":
            scores = scores + rest[0]
        elif self.mask:
            scores = np.where(rest[0] == (self.mask == "keep"), scores, self.fill)
        if self.diagonal is not None:
            scores = np.where(np.tri(self.queries, self.keys, self.diagonal), scores, -np.inf)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(2, keepdims=True))
            weights /= weights.sum(2, keepdims=True)
        if self.zeroed == "empty":
            weights = np.where((scores == -np.inf).all(2, keepdims=True), 0, weights)
        elif self.zeroed:
            weights = np.where(np.isnan(weights) if self.zeroed == "nan" else rest[-1], 0, weights)
        out = np.empty(self.view("out").size)
        out[result] = weights @ value
        return out

    def __str__(self) -> str:
        sizes = f"{self.heads} x {self.queries} queries, {self.keys} keys, depth {self.depth}"
        causal = ", causal" * (self.diagonal is not None)
        return f"{sizes}{causal}{', masked' * bool(self.mask)}{describe(self)}"
