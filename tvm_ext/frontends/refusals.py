"""How the frontends say that they cannot import a node."""

import contextlib
from collections.abc import Iterator, Mapping

import tvm
from tvm import relax

from tvm_ext.frontends import limits
from tvm_ext.ops.array import emitting, site
from tvm_ext.ops.tensors import NotStatic, dims, named, static
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error, gist


class Unsupported(Error, tvm.error.OpNotImplemented):
    """Also TVM's own exception, which callers of its frontends may catch."""


class NodeError(Error):
    """A failure that already names its node."""


def refuse_unsupported(nodes_by_op: Mapping[str, list[str]]) -> None:
    """List every unsupported operator with its nodes, if there are any."""
    if not nodes_by_op:
        return
    listed = "; ".join(
        f"{op} ({', '.join(nodes[:5])}{f' and {len(nodes) - 5} more' if nodes[5:] else ''})"
        for op, nodes in sorted(nodes_by_op.items())
    )
    raise Unsupported(
        f"The model uses unsupported operators: {listed}.",
        "Export it without them, or cut it before these nodes with --output-names (in Python, "
        "output_names=).",
    )


@contextlib.contextmanager
def converting(builder: relax.BlockBuilder, op: str, node: str) -> Iterator[None]:
    """Around one node's converter. Any failure becomes an `Error` that names the node."""
    try:
        with emitting(builder, f"{op} node {node}"):
            yield
    except NodeError:
        raise
    except Exception as error:  # TVM's converters raise whatever comes to hand.
        if isinstance(error, Error):
            reason = str(error)
        elif isinstance(error, NotStatic):
            reason = "it needs sizes or parameters that are known only at run time."
            if size_rules.active():
                reason += "\nGive numbers in place of the names of the sizes that reach it."
        else:
            reason = f"{gist(error)}\nCheck the input shapes, and that the model is valid."
        raise NodeError(f"Cannot import {op} node {node}: {reason}") from error


def check_result(value: object) -> None:
    """Refuse a node's result if it is over the size limit."""
    if isinstance(getattr(value, "ty", None), relax.TensorType):
        with contextlib.suppress(NotStatic):
            if (rules := size_rules.active()) and sizes.is_open(dims(value)):
                rules.hold(f"the result of {site.get().node}", named(dims(value)))
            limits.check_tensor("its result", static(dims(value)))


def training_mode() -> Error:
    """The refusal of a batch norm or dropout that was exported while training."""
    return Error(
        "it is in training mode, and only inference is supported.",
        "Export the model for inference (in PyTorch, call model.eval() first).",
    )
