"""Gives the kernels on the host their memory, and copies each tensor that crosses over once."""

from collections import ChainMap, defaultdict
from collections.abc import Collection

import tvm
from tvm import relax

from tvm_ext.kernels.layer import Copy
from tvm_ext.support.relax_utils import op_name, size_in_bytes, tensor_types
from tvm_ext.support.sizes import typical

#: On a function: the positions of the parameters that may be passed in the host's memory.
HOST_INPUTS = "tvm_ext.host_inputs"
#: For a kernel's name and the number of its call, the copies just before it and just after it.
Copies = dict[tuple[str, int], list[Copy]]


def insert(
    mod: tvm.IRModule, on_host: Collection[str], open_ends: bool
) -> tuple[tvm.IRModule, Copies]:
    """`mod` with its copies. With `open_ends`, main's inputs and outputs may be on the host."""
    mod, rewriter = relax.transform.ToNonDataflow()(mod), _Rewriter(on_host)
    for var, func in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
        if isinstance(func, relax.Function):
            mod[var] = rewriter.function(func, open_ends and var.name_hint == "main")
    copies = {call: [copy for _, copy in notes] for call, notes in rewriter.copies.items()}
    return relax.transform.Normalize()(mod), copies


class _Rewriter:
    def __init__(self, on_host: Collection[str]) -> None:
        self.on_host = on_host
        #: Each copy with the variable that it is of.
        self.copies: dict[tuple[str, int], list[tuple[relax.Var, Copy]]] = defaultdict(list)
        self.calls: dict[str, int] = defaultdict(int)
        #: The variables in the host's memory, and the reshapes and tuples, which copy nothing.
        self.hosted: set[relax.Var] = set()
        self.views: dict[relax.Var, relax.Expr] = {}
        self.moved: ChainMap[relax.Expr, relax.Var] = ChainMap()
        self.used_on_device: set[relax.Expr] = set()
        self.emitted: list[relax.Binding] = []
        self.pending: list[tuple[relax.Var, str]] = []
        self.latest = ("", 0)

    def function(self, func: relax.Function, open_ends: bool) -> relax.Function:
        body = self.sequence(func.body, keep_result=open_ends)
        free = [open_ends and p not in self.used_on_device and p in self.moved for p in func.params]
        inputs = [param for param, is_free in zip(func.params, free, strict=True) if is_free]
        self.note(self.latest, "after")
        for notes in self.copies.values():
            notes[:] = [(of, copy) for of, copy in notes if of not in set(inputs)]
        new = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
        return new.with_attr(HOST_INPUTS, [at for at, is_free in enumerate(free) if is_free])

    def sequence(self, old: relax.SeqExpr, keep_result: bool = False) -> relax.SeqExpr:
        outer, self.emitted = self.emitted, []
        for binding in (each for block in old.blocks for each in block.bindings):
            self.bind(binding)
        if keep_result:
            self.used_on_device |= self.sources(old.body)
        result = old.body if keep_result else self.to_device(old.body)
        new, self.emitted = relax.SeqExpr([relax.BindingBlock(self.emitted)], result), outer
        return new

    def branch(self, old: relax.SeqExpr) -> relax.SeqExpr:
        self.moved = self.moved.new_child()
        new = self.sequence(old)
        self.moved = self.moved.parents
        return new

    def bind(self, binding: relax.Binding) -> None:
        var, value = binding.var, binding.value
        if isinstance(binding, relax.MatchCast):
            self.views[var] = value
            self.emitted.append(binding)
            return
        is_view = isinstance(value, relax.Var | relax.Tuple | relax.TupleGetItem)
        if is_view or op_name(value) == "relax.reshape":
            self.views[var] = value
        elif isinstance(value, relax.If):
            branches = self.branch(value.true_branch), self.branch(value.false_branch)
            value = relax.If(value.cond, *branches)
        elif isinstance(value, relax.Call):
            name = value.args[0].name_hint if op_name(value).startswith("relax.call_tir") else ""
            if name in self.on_host:
                value = self.host_call(value, var.ty)
                self.hosted.add(var)
            else:
                args = [self.to_device(arg) for arg in value.args]
                value = relax.Call(value.op, args, value.attrs, value.ty_args)
            if name:
                self.latest = name, self.calls[name]
                self.calls[name] += 1
                self.note(self.latest, "before")
        self.emitted.append(relax.VarBinding(var, value))

    def note(self, call: tuple[str, int], when: str) -> None:
        self.copies[call] += [
            (of, Copy(to, typical(size_in_bytes(of.ty)), when)) for of, to in self.pending
        ]
        self.pending = []

    def host_call(self, call: relax.Call, result: relax.Type) -> relax.Call:
        inputs = [self.to_host(each) for each in call.args[1].fields]
        if op_name(call) == "relax.call_tir_inplace":
            args = [call.args[0], relax.Tuple(inputs), *call.args[2:]]
            return relax.Call(call.op, args, call.attrs, call.ty_args)
        types = tensor_types(result)
        outputs = [
            self.packed("host_tensor", ty, ty.shape, tvm.ir.StringImm(str(ty.dtype)))
            for ty in types
        ]
        positions = list(range(len(inputs), len(inputs) + len(outputs)))
        arguments = relax.Tuple([*inputs, *outputs])
        return relax.call_tir_inplace(call.args[0], arguments, positions, types, *call.args[2:])

    def emit(self, value: relax.Expr, ty: relax.Type) -> relax.Var:
        var = relax.Var("moved", ty)
        self.emitted.append(relax.VarBinding(var, value))
        return var

    def packed(self, name: str, ty: relax.Type, *args: relax.Expr) -> relax.Var:
        return self.emit(relax.call_pure_packed(f"tvm_ext.{name}", *args, ty_args=ty), ty)

    def sources(self, expr: relax.Expr) -> set[relax.Expr]:
        """The variables whose memory `expr` shares."""
        found = set()
        for var in relax.analysis.free_vars(expr):
            found |= self.sources(self.views[var]) if var in self.views else {var}
        return found

    def to_host(self, expr: relax.Expr) -> relax.Expr:
        return self.across(expr, "host")

    def to_device(self, expr: relax.Expr) -> relax.Expr:
        self.used_on_device |= self.sources(expr)
        return self.across(expr, "device") if self.sources(expr) & self.hosted else expr

    def across(self, expr: relax.Expr, side: str) -> relax.Expr:
        """`expr` on `side`. A view is made again there, so that all its views share one copy."""
        view: relax.Expr = self.views.get(expr) if isinstance(expr, relax.Var) else expr
        if isinstance(view, relax.Tuple):
            fields = relax.Tuple([self.across(each, side) for each in view.fields])
            return fields if view is expr else self.emit(fields, expr.ty)
        if isinstance(view, relax.Var):
            return self.across(view, side)
        if op_name(view) == "relax.reshape":
            return self.emit(
                relax.op.reshape(self.across(view.args[0], side), view.args[1]), expr.ty
            )
        if isinstance(view, relax.TupleGetItem):
            whole = self.views.get(view.tuple_value)
            if isinstance(whole, relax.Tuple):
                return self.across(whole.fields[view.index], side)
        if bool(self.sources(expr) & self.hosted) == (side == "host"):
            return expr
        if isinstance(expr.ty, relax.TupleType):
            fields = [self.field(expr, index) for index in range(len(expr.ty.fields))]
            return self.emit(self.across(relax.Tuple(fields), side), expr.ty)
        if not isinstance(expr.ty, relax.TensorType):
            return expr
        if expr not in self.moved:
            self.moved[expr] = self.copy(expr, side)
        return self.moved[expr]

    def field(self, whole: relax.Var, index: int) -> relax.Var:
        item = relax.TupleGetItem(whole, index)
        var = self.emit(item, whole.ty.fields[index])
        self.views[var] = item
        return var

    def copy(self, expr: relax.Expr, side: str) -> relax.Var:
        if not isinstance(expr, relax.Var):
            return self.packed("constant_on_host", expr.ty, expr)
        self.pending.append((expr, side))
        if side == "host":
            return self.packed("to_host", expr.ty, expr)
        return self.emit(relax.call_dps_packed("tvm_ext.copy", [expr], expr.ty), expr.ty)
