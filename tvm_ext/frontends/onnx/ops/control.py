"""If, Loop and Scan. What is known on import is unrolled; the rest is decided at run time."""

from collections.abc import Callable, Sequence

import onnx
from tvm import relax
from tvm_ffi import structural_equal

from tvm_ext._tvm.blocks import declare, define, scoped
from tvm_ext.frontends.onnx.ops import dtypes
from tvm_ext.frontends.onnx.ops.node import Node, Value
from tvm_ext.ops import arithmetic, indexing
from tvm_ext.ops.array import Array, constant, full, stack
from tvm_ext.ops.tensors import static
from tvm_ext.support.errors import Error

#: Converts a nested graph on the given inputs, and returns its outputs.
Run = Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]

#: The same, given first what the graph reads from outside.
Rerun = Callable[[Sequence[relax.Var], onnx.GraphProto, Sequence[relax.Expr]], list[relax.Expr]]
#: The most steps that are unrolled.
MAX_STEPS = 1024
#: A loop that could also run as one is unrolled up to this many.
_FEW_STEPS = 16


def _either(node: Node, condition: Array, *branches: Callable[[], Sequence[Value]]) -> list[Value]:
    """The values of the first branch if `condition` holds, else of the second."""
    then, otherwise = (scoped(node.builder, lambda f=f: relax.Tuple(list(f()))) for f in branches)  # type: ignore[misc]
    chosen = node.builder.emit(relax.If(condition.reshape().expr, then, otherwise))
    return [
        node.builder.emit(relax.TupleGetItem(chosen, at)) for at in range(len(chosen.ty.fields))
    ]


def if_(node: Node, run: Run) -> list[Value]:
    condition, then, otherwise = node.array(), node.attr("then_branch"), node.attr("else_branch")
    if condition.is_constant:
        return run(then if condition.known().item() else otherwise, [])
    return _either(node, condition, lambda: run(then, []), lambda: run(otherwise, []))


def _stacked(rows: Sequence[Value], declared: onnx.ValueInfoProto, axis: int = 0) -> relax.Expr:
    if rows:
        return stack(list(map(Array, rows)), axis).expr
    kind = declared.type.tensor_type
    shape = [dim.dim_value for dim in kind.shape.dim]
    shape.insert(range(len(shape) + 1)[axis], 0)
    return full(shape, 0, dtypes.dtype(kind.elem_type)).expr


def _check_steps(count: int) -> None:
    if count > MAX_STEPS:
        raise Error(f"it would be unrolled to more than the limit of {MAX_STEPS} steps.")


def scan(node: Node, run: Run) -> list[Value]:
    if node.opset >= 9:
        return _scan(node, run, list(node.inputs))
    if node.input(0) is not None:
        raise Error("its sequence_lens is not supported.", "Export it at opset 9 or later.")
    batched = list(map(Array, node.inputs[1:]))  # Opset 8 has a batch axis before all others.
    (batch,) = static(batched[0].shape[:1])
    results = [_scan(node, run, [x.select(0, at).expr for x in batched]) for at in range(batch)]
    return [stack(list(map(Array, each)), 0).expr for each in zip(*results, strict=True)]


def _step(x: Array, axis: int, step: int) -> relax.Expr:
    """One slice. Its number is given in a tensor, so that all steps share their kernels."""
    return indexing.take(x, constant([step]), axis).squeeze(axis).expr


def _scan(node: Node, run: Run, inputs: list[Value]) -> list[Value]:
    body, count = node.attr("body"), node.attr("num_scan_inputs")
    states, kept = inputs[:-count], len(inputs) - count

    def settings(name: str) -> list[int]:
        return [*node.attr(name, []), *[0] * max(count, len(body.output))]

    ways = settings("scan_input_directions" if node.opset >= 9 else "directions")
    scanned = list(zip(map(Array, inputs[kept:]), settings("scan_input_axes"), ways, strict=False))
    (steps,) = static([scanned[0][0].shape[scanned[0][1]]])
    _check_steps(steps)
    history = []
    for step in range(steps):
        slices = [_step(x, axis, -1 - step if back else step) for x, axis, back in scanned]
        results = run(body, [*states, *slices])
        states = results[:kept]
        history.append(results[kept:])
    outputs = zip(
        body.output[kept:],
        settings("scan_output_axes"),
        settings("scan_output_directions"),
        strict=False,
    )
    return states + [
        _stacked([rows[at] for rows in history][:: -1 if back else 1], declared, axis)
        for at, (declared, axis, back) in enumerate(outputs)
    ]


def loop(node: Node, run: Run, captured: Sequence[relax.Var], rerun: Rerun) -> list[Value]:
    """`captured` is what the body reads from outside; `rerun(values, ...)` runs it on others."""
    body: onnx.GraphProto = node.attr("body")
    states: list[relax.Expr] = list(node.inputs[2:])
    limit = (node.optional(0) or constant(2**63 - 1, "int64")).reshape()
    going = (node.optional(1) or constant(True)).reshape()
    history: list[list[Value]] = []
    gathers = len(body.output) > 1 + len(states)
    plain = all(isinstance(x.ty, relax.TensorType) for x in (*states, *captured))
    while limit.is_constant and going.is_constant:
        if len(history) >= limit.known() or not going.known():
            declared = enumerate(body.output[1 + len(states) :])
            return states + [_stacked([rows[at] for rows in history], put) for at, put in declared]
        if plain and not gathers and limit.known() > _FEW_STEPS and len(history) >= _FEW_STEPS:
            break
        _check_steps(len(history) + 1)
        holds, *results = run(body, [constant(len(history), "int64").expr, going.expr, *states])
        going = going if node.input(1) is None else Array(holds).reshape()
        states = results[: len(states)]
        history.append(results[len(states) :])
    if gathers or not plain:
        raise Error(
            "it gathers its steps' results, and their number is known only at run time.",
            "Give it a constant trip count and condition.",
        )
    start = [constant(len(history), "int64").expr, going.expr, *states]
    function = _loop_function(node, start, captured, rerun)
    finished = node.builder.emit(function((limit - len(history)).expr, *start, *captured))
    return [relax.TupleGetItem(finished, 2 + at) for at in range(len(states))]


def _loop_function(
    node: Node, start: Sequence[relax.Expr], captured: Sequence[relax.Var], rerun: Rerun
) -> relax.GlobalVar:
    """f(count, step, condition, *states, *captured), which takes up to `count` more steps.

    Relax has only recursion, on the machine's stack. So f takes its steps in two halves, and is
    never more than 63 calls deep.
    """
    builder, count = node.builder, relax.Var("count", start[0].ty)
    carried, outer = ([relax.Var("value", x.ty) for x in each] for each in (start, captured))
    params, result = [count, *carried, *outer], relax.TupleType([x.ty for x in start])
    itself = declare(builder, "loop", params, result)

    def once() -> list[Value]:
        holds, *states = rerun(outer, node.attr("body"), carried)
        if not all(structural_equal(a.ty, b.ty) for a, b in zip(carried[2:], states, strict=True)):
            raise Error("its values change shape from step to step, whose number is not known.")
        going = carried[1] if node.input(1) is None else Array(holds).reshape().expr
        return [(Array(carried[0]) + 1).expr, going, *states]

    def halves() -> list[Value]:
        first, values = arithmetic.divide(Array(count), constant(2, "int64")), carried
        for steps in (first, Array(count) - first):
            done = builder.emit(itself(steps.expr, *values, *outer))
            values = [builder.emit(relax.TupleGetItem(done, at)) for at in range(len(carried))]
        return values

    def steps() -> list[Value]:
        return _either(node, Array(count).equal(1), once, halves)

    def body() -> relax.Expr:
        return relax.Tuple(
            _either(node, Array(carried[1]) & (Array(count) > 0), steps, lambda: carried)
        )

    define(builder, itself, params, result, body)
    return itself
