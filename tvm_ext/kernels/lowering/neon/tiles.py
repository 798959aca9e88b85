"""Obeys `hints.assemble`: has a tile's reduction call assembly instead."""

import functools
import hashlib
import itertools
from collections.abc import Callable

import tvm
from tvm import tirx
from tvm_ffi import structural_map

from tvm_ext._tvm import stack
from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.neon import in_order, nests, out_of_order
from tvm_ext.kernels.lowering.neon.assembly import Assembly
from tvm_ext.kernels.lowering.neon.products import Chunk, chunk_of
from tvm_ext.kernels.lowering.tir import find, with_body
from tvm_ext.support.relax_utils import byte_count

WRITERS: dict[str, Callable[[Assembly, Chunk], None]] = {
    hints.OUT_OF_ORDER: out_of_order.write,
    hints.LIKE_A53: functools.partial(in_order.write, pairs_loads=True),
    hints.LIKE_A55: functools.partial(in_order.write, pairs_loads=False),
}


def rewrite(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Of a function whose borders are peeled."""
    if not any(hints.ASSEMBLE in each.annotations for each in find(func.body, tirx.For)):
        return func
    # This drops the tests and clamps that peeling has settled.
    mod = tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))
    func = tirx.transform.StmtSimplify()(mod)["main"]
    analyzer, sums, read = tvm.sym.Analyzer(), set(), set[tirx.Buffer]()
    for loop in find(func.body, tirx.For):
        analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
    sequences = (each.seq for each in find(func.body, tirx.SeqStmt))
    before = {after: first for each in sequences for first, after in itertools.pairwise(each)}

    def replaced(loop: tirx.For) -> tirx.Stmt:
        found = nests.match(loop, before.get(loop), analyzer)
        if found and (chunk := chunk_of(found.reduction)):
            sums.add(found.sums)
            read.update(each.args[0].source for each in found.arguments[1:3])
            return _call(found, chunk)
        is_marked = hints.ASSEMBLE in loop.annotations
        return with_body(loop, loop.body, hints.ASSEMBLE) if is_marked else loop

    def apart(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        """TVM would have sums share memory with a buffer that LLVM cannot keep in registers."""
        buffer = allocation.buffer
        if buffer in read:
            # A use of its pointer stops TVM from compacting it again, under the assembly's strides.
            return tirx.SeqStmt([allocation, tirx.Evaluate(tirx.buffer_data(buffer))])
        size = byte_count(buffer.ty.shape, buffer.ty.dtype) if buffer in sums else stack.TVM_LIMIT
        return stack.declare(buffer, size) if size < stack.TVM_LIMIT else allocation

    body = structural_map(func.body, (tirx.For, replaced), order="pre")
    return func.with_body(structural_map(body, (tirx.AllocBuffer, apart)))


def _call(found: nests.Match, chunk: Chunk) -> tirx.Stmt:
    code = Assembly(found.reduction)
    WRITERS[found.pipeline](code, chunk)
    name = f"tile_{hashlib.sha256(code.function('', found.places).encode()).hexdigest()[:16]}"
    call = tirx.Evaluate(tirx.call_extern("int32", name, *found.arguments))
    source = tvm.ir.StringImm(code.function(name, found.places))
    return tirx.AttrStmt(0, "pragma_import_llvm", source, call)
