"""Einstein sums, as transposes and products of matrices."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from tvm_ext.ops import indexing, reductions
from tvm_ext.ops.array import Array, broadcast_shape, iota
from tvm_ext.support.errors import Error

#: A tensor, and the label of each axis. Those of an ellipsis are negative numbers, as text.
Term = tuple[Array, list[str]]


def einsum(equation: str, operands: Sequence[Array]) -> Array:
    left, arrow, right = equation.replace(" ", "").partition("->")
    specs = left.split(",")
    if len(specs) != len(operands):
        raise Error(f"its equation {equation!r} is not for {len(operands)} inputs.")
    terms = [(x, _labels(spec, x.rank)) for spec, x in zip(specs, operands, strict=True)]
    counts = Counter(label for _, labels in terms for label in labels)
    unnamed = sum(label.startswith("-") for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    wanted = _labels(right, len(right) - 3 + unnamed if "..." in right else len(right))
    terms = list(map(_diagonals, terms))
    result = terms[0]
    for at in range(1, len(terms)):
        later = {label for _, labels in terms[at + 1 :] for label in labels}
        result = _contracted(result, terms[at], later.union(wanted))
    x, labels = _summed(result, wanted)
    return x.transpose(*map(labels.index, wanted))


def _labels(spec: str, rank: int) -> list[str]:
    before, dots, after = spec.partition("...")
    missing = rank - len(before) - len(after)
    if missing < 0 or (missing and not dots):
        raise Error(f"its subscripts {spec!r} are not for {rank} axes.")
    return [*before, *map(str, range(-missing, 0)), *after]


def _diagonals(term: Term) -> Term:
    x, labels = term
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return term
    pairs = zip(x.shape, labels, strict=True)
    places = [iota(size).along(distinct.index(label), len(distinct)) for size, label in pairs]
    return indexing.index(x, places), distinct


def _summed(term: Term, kept: Collection[str]) -> Term:
    x, labels = term
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return reductions.total(x, gone), [label for label in labels if label in kept]


def _contracted(one: Term, other: Term, kept: set[str]) -> Term:
    one, other = _summed(one, kept.union(other[1])), _summed(other, kept.union(one[1]))
    sizes = {
        label: broadcast_shape(
            *([x.shape[own.index(label)]] for x, own in (one, other) if label in own)
        )[0]
        for label in {*one[1], *other[1]}
    }
    batch = [label for label in one[1] if label in other[1] and label in kept]
    inner = [label for label in one[1] if label in other[1] and label not in kept]
    rows, columns = ([x for x in own if x not in batch + inner] for _, own in (one, other))

    def matrices(term: Term, *groups: list[str]) -> Array:
        order = [label for group in (batch, *groups) for label in group]
        x = term[0].transpose(*map(term[1].index, order)).broadcast_to([sizes[k] for k in order])
        outer = [batch] if batch else []
        return x.reshape(*(math.prod(sizes[k] for k in group) for group in (*outer, *groups)))

    labels = batch + rows + columns
    product = matrices(one, rows, inner) @ matrices(other, inner, columns)
    return product.reshape(*(sizes[label] for label in labels)), labels
