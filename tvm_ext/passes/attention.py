"""Joins a product, a scale, a mask, a softmax and another product into one layer.

Every exporter, and every definition of an attention operator, comes down to these. Whatever is
only nearly attention keeps its separate layers.
"""

import contextlib
import math
import operator
from dataclasses import dataclass, field, replace

import numpy as np
from tvm.target import Target

from tvm_ext.passes import graph, select, viewing
from tvm_ext.passes.anchors import Anchors, NotApplicableError
from tvm_ext.passes.graph import Anchor, Elementwise, Reshape, Transpose, Users, Value, called
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Attention, Matmul, Softmax
from tvm_ext.workloads.views import View

#: Beside an ordinary score, one this low has the weight 0.
_HIDING = -1e30


@dataclass
class _Match:
    """What has been found so far, going back from the second product."""

    attention: Attention
    users: Users
    #: All that the layer replaces.
    inner: list[Value] = field(default_factory=list)
    tensors: dict[str, tuple[Value, View]] = field(default_factory=dict)

    def enter(self, value: Value) -> Value:
        """Take `value` in, and with it any reshapes that keep the matrices as they are."""
        self.inner.append(value)
        if value.op == Reshape() and value.inputs[0].shape[-2:] == value.shape[-2:]:
            return self.enter(value.inputs[0])
        return value

    def note(self, **fields: object) -> None:
        self.attention = replace(self.attention, **fields)  # type: ignore[arg-type]

    def broadcast(self, name: str, tensor: Value, scores: Value) -> None:
        tensor = _unbroadcast(tensor)
        view = viewing.broadcast(tensor.shape, scores.shape[:-2])
        self.tensors[name] = viewing.flat(tensor), view


def join(roots: list[Value], anchors: Anchors, target: Target) -> None:
    """Rewrite the graph in place."""
    products = [each for each in graph.layers(roots) if isinstance(each.anchor.workload, Matmul)]
    users = graph.users(roots) if products else {}
    for product in products:
        if not (match := _match(product, users)):
            continue
        layers = [each.anchor for each in (*match.inner, product) if isinstance(each.op, Anchor)]
        if all(select.is_ours(each, target) for each in layers):
            with contextlib.suppress(NotApplicableError):
                _replace(product, match, anchors, sorted(each.name for each in layers))
                users = graph.users(roots)


def _workload(value: Value) -> object:
    return value.op.workload if isinstance(value.op, Anchor) else None


def _match(second: Value, users: Users) -> _Match | None:
    if not isinstance(product := _workload(second), Matmul):
        return None
    (heads, queries, value_depth), keys = product.sizes, product.depth
    if not _is_plain(product.left, (heads, queries, keys)):
        return None
    match = _Match(Attention(heads, queries, keys, 0, value_depth), users)
    match.tensors["value"] = second.inputs[1], product.right
    weights = second.inputs[0]
    if weights.op == Reshape():  # The layer reads it flat.
        match.inner.append(weights)
        weights = weights.inputs[0]
    softmax = _unguarded(match, match.enter(weights))
    if softmax.shape[-2:] != (queries, keys):
        return None
    if _workload(softmax) != Softmax(softmax.shape, len(softmax.shape) - 1):
        return None
    scores = _unmasked(match, match.enter(softmax.inputs[0]))
    while factor := viewing.scaling(scores):
        match.note(scale=match.attention.scale * factor)
        scores = match.enter(scores.inputs[0])
    if not isinstance(first := _workload(scores), Matmul) or first.sizes != (heads, queries, keys):
        return None
    if any(user not in (*match.inner, second) for each in match.inner for user in users[each]):
        return None
    match.note(depth=first.depth, scale=match.attention.scale * first.scale)
    match.tensors["query"] = scores.inputs[0], first.left
    right = first.right
    match.tensors["key"] = scores.inputs[1], right._replace(row=right.column, column=right.row)
    reads_inner = any(tensor in match.inner for tensor, _ in match.tensors.values())
    return None if reads_inner or product.scale != 1 else match


def _is_plain(view: View, shape: tuple[int, int, int]) -> bool:
    if is_open((view, shape)):
        return view == viewing.broadcast(shape, shape[:1])
    _, rows, columns = shape
    probes = np.indices((shape[0], min(rows, 2), min(columns, 2)), sparse=True)
    plain = View.plain(*shape)
    return view.size == plain.size and np.array_equal(view.at(*probes), plain.at(*probes))


def _unbroadcast(value: Value) -> Value:
    while given := called(value, "broadcast_to"):
        value = given[0]
    return value


def _is_all(value: Value, number: float) -> bool:
    array = _unbroadcast(value).array
    return array is not None and bool((array == number).all())


def _unguarded(match: _Match, weights: Value) -> Value:
    """What `weights` is, but for the rows that are zeroed."""
    given = called(weights, "where")
    if not given or not _is_all(given[1], 0) or given[2].shape != weights.shape:
        return weights
    condition, _, softmax = given
    if called(condition, "isnan") == [softmax]:
        match.inner.append(condition)
        match.note(zeroed="nan")
    elif softmax.inputs and (tests := _all_hidden(condition, softmax.inputs[0])):
        match.inner += tests
        match.note(zeroed="empty")
    elif condition.shape[-1:] not in ((), (1,)):
        return weights
    elif not _is_all(condition, False):
        match.broadcast("zeroed", condition, weights)
        match.note(zeroed="given")
    return match.enter(softmax)


def _all_hidden(condition: Value, scores: Value) -> list[Value] | None:
    """The values between them, if it is PyTorch's `not any(not (scores == -inf), -1)`."""
    tests = []
    if condition.shape != (*scores.shape[:-1], 1):
        return None
    for name in ("logical_not", "not_equal", "max", "astype", "logical_not", "equal"):
        wanted = -math.inf if name == "equal" else 0
        if not (given := called(condition, name)) or (given[1:] and not _is_all(given[1], wanted)):
            return None
        tests.append(condition)
        condition = given[0]
    return tests if condition is scores else None


def _unmasked(match: _Match, scores: Value) -> Value:
    """What `scores` is without its mask."""
    kind, fill, given = "add", -math.inf, called(scores, "where")
    if scores.op == Elementwise("add"):
        bare, mask = sorted(scores.inputs, key=lambda each: not _leads_to_product(each))
    elif given:
        mask, bare, other = given
        kind = "keep"
        if bare.array is not None:
            kind, bare, other = "hide", other, bare
        if other.array is None or not _is_all(other, fill := float(other.array.flat[0])):
            return scores
    else:
        return scores
    if bare.shape != scores.shape:
        return scores
    if (diagonal := _diagonal(mask, kind, fill, scores.shape[-2:])) is None:
        match.broadcast("mask", mask, scores)
        match.note(mask=kind, fill=fill)
    elif diagonal < scores.shape[-1] - 1:
        match.note(diagonal=diagonal)
    return match.enter(bare)


def _leads_to_product(value: Value) -> bool:
    while value.op == Reshape() or viewing.scaling(value):
        value = value.inputs[0]
    return isinstance(_workload(value), Matmul)


def _diagonal(mask: Value, kind: str, fill: float, shape: tuple[int, ...]) -> int | None:
    """For a constant mask that only hides the keys beyond a diagonal, that diagonal."""
    if mask.array is None or fill > _HIDING or is_open(shape):
        return None
    visible = mask.array == (kind == "keep")  # An added mask is 0 there.
    if kind == "add" and not (visible | (mask.array <= _HIDING)).all():
        return None
    visible = np.broadcast_to(visible, np.broadcast_shapes(visible.shape, shape))
    diagonal = int(visible.reshape(-1, shape[1])[0].sum()) - 1
    return (
        diagonal
        if diagonal >= 0 and (visible == np.tri(shape[0], shape[1], diagonal)).all()
        else None
    )


def _replace(product: Value, match: _Match, anchors: Anchors, absorbed: list[str]) -> None:
    """The layer writes its result in the order of any transpose that follows."""
    last = result = product
    back: list[viewing.Move] = []
    while len(match.users[last]) == 1 and (user := match.users[last][0]):
        if not isinstance(user.op, Reshape | Transpose):
            break
        if isinstance(user.op, Transpose):
            back.insert(0, operator.methodcaller("transpose", np.argsort(user.op.axes).tolist()))
        else:
            back.insert(0, operator.methodcaller("reshape", last.shape))
        last = user
        if view := viewing.moved(user.shape, back, product.shape[:-2]):
            result, match.tensors["out"] = user, (user, view)
    match.note(views=tuple(sorted((name, view) for name, (_, view) in match.tensors.items())))
    inputs = [match.tensors[each.name][0] for each in match.attention.inputs]
    layer = anchors.layer(match.attention, *inputs)
    layer.anchor.absorbed = tuple(absorbed)
    result.become(Value(Reshape(), [layer]))
