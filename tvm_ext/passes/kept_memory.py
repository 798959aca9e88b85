"""Has a GPU's model with named sizes keep its memory, and on CUDA a graph for its recent shapes.

TVM's pool would keep a buffer for each size that it has ever seen, and its cache a graph for each.
So "main" calls native/src/routes/any_size.cc, which is linked into the model.
"""

from collections.abc import Iterable

import numpy as np
import tvm
from tvm import relax, tirx
from tvm_ffi import structural_map

from tvm_ext.support import sizes
from tvm_ext.support.relax_utils import bindings, op_name, size_in_bytes

SOURCE = "any_size"
_ALLOCATION = "relax.builtin.alloc_tensor"


def rewritten(mod: tvm.IRModule, replays: bool) -> tvm.IRModule:
    """Its memory is explicit. Only one that `replays` must be free of control flow."""
    main, constant = mod["main"], relax.const(np.zeros(1, "float32"))
    ends = _leading_to(main.body.body, bindings(main))
    allocations = [each for each in bindings(main) if op_name(each.value) == _ALLOCATION]
    results = [each.var for each in allocations if each.var in ends]

    def kept(binding: relax.VarBinding) -> relax.VarBinding:
        if op_name(binding.value) != _ALLOCATION:
            return binding
        places = [at for at, each in enumerate(results) if each.same_as(binding.var)]
        # Tensors take turns in the buffers of a family, whose sizes are within a factor of four.
        usual = sizes.typical(size_in_bytes(binding.var.ty)) or 0
        family = tirx.const(~places[0] if places else usual.bit_length() // 2, "int64")
        given = [constant, family, *binding.value.args[:2]]
        call = relax.Call(relax.ExternFunc("tvm_ext_tensor"), given, ty_args=[binding.var.ty])
        return relax.VarBinding(binding.var, call)

    main = structural_map(main, (relax.VarBinding, kept))
    builder = relax.BlockBuilder(mod)
    if replays:
        inner = [each for each in bindings(main) if each.var not in set(results)]
        body = relax.SeqExpr([relax.BindingBlock(inner)], relax.Tuple([]))
        launches = relax.Function([*main.params, *results], body, relax.TupleType([]), False)
        callee = builder.add_func(relax.utils.copy_with_new_vars(launches), "launches")
        given = [constant, tirx.const(len(main.params), "int64"), callee, *main.params, *results]
        # The machine needs a register for the result of any function that is called within.
        call = relax.op.call_builtin_with_ctx("tvm_ext_replay", given, ty_args=relax.AnyType())
        outer = [each for each in bindings(main) if each.var in ends]
        outer.append(relax.VarBinding(relax.Var("replayed", relax.AnyType()), call))
        body = relax.SeqExpr([relax.BindingBlock(outer)], main.body.body)
        main = relax.Function(main.params, body, main.ret_ty, False, main.attrs)
    mod = builder.get()
    mod["main"] = main
    return relax.transform.Normalize()(mod)


def _leading_to(result: relax.Expr, made: Iterable[relax.Binding]) -> set[relax.Var]:
    """The variables that `result` is put together from. A kernel's call gives none."""
    found = set(relax.analysis.free_vars(result))
    for each in reversed(list(made)):
        if each.var in found and isinstance(each.value, relax.If):
            branches = each.value.true_branch, each.value.false_branch
            found.update(var for it in branches for var in relax.analysis.free_vars(it.body))
        elif each.var in found:
            found.update(relax.analysis.free_vars(each.value))
    return found
