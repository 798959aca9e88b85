"""The flat list of calls: its arena, and that TVM's own loader runs the same file."""

import random

import pytest
import tvm
from support import graphs
from support.graphs import conv, emit
from tvm import relax, tirx

import tvm_ext
from tvm_ext import api
from tvm_ext.codegen import call_list
from tvm_ext.codegen.call_list import Call, Memory, Place


def listed(mod):
    scheduled = api.schedule(mod, tvm_ext.target("avx2"))
    return call_list.of(scheduled.module, scheduled.manifest.target["shared_inputs"])


@pytest.mark.parametrize("seed", range(20))
def test_tensors_that_are_live_together_never_overlap(seed):
    rng, calls, made = random.Random(seed), [], []
    for _ in range(60):
        size = rng.choice([0, 1, 63, 64, 65, rng.randrange(10**5)])
        made.append(Place(Memory("arena", size), 0, size))
        calls.append(Call("kernel", [*rng.choices(made[-8:], k=2), made[-1]]))
    total = call_list._share_arena(calls)[0]
    for number in range(len(calls)):
        before, after = (
            {place.memory for call in part for place in call.arguments}
            for part in (calls[: number + 1], calls[number:])
        )
        end = 0
        for each in sorted((x for x in before & after if x.size), key=lambda x: x.start):
            assert each.start >= end and each.start % 64 == 0
            end = each.start + each.size
        assert end <= total


def test_the_arena_does_not_grow_with_the_depth_and_tied_weights_are_stored_once():
    def stack(depth):
        def body(x):
            for _ in range(depth):
                x = relax.op.nn.relu(conv(x, 16, 16))
            return x

        return listed(graphs.module(body, x=(1, 16, 20, 20)))

    short, long = stack(3), stack(12)
    assert len(long.calls) == len(short.calls) + 9
    assert (long.arena_bytes, long.weight_bytes) == (short.arena_bytes, short.weight_bytes)


def test_tvms_own_loader_runs_the_saved_file(tmp_path):
    def body(x, y):
        made = emit(conv(x, 3, 8))
        return relax.Tuple([made, y, graphs.const(4), made])

    mod = graphs.module(body, x=(1, 3, 5, 7), y=(6,))
    assert listed(mod)
    tvm_ext.compile(mod).save(tmp_path / "net.so")
    loaded, inputs = tvm.runtime.load_module(tmp_path / "net.so"), graphs.inputs_for(mod)
    graphs.assert_close(graphs.run_executable(loaded, inputs), graphs.run_stock(mod, inputs))
    with pytest.raises((ValueError, RuntimeError), match="y"):
        graphs.run_executable(loaded, [inputs[0], graphs.random(5)])


def test_scratch_that_tvm_moves_to_the_top_of_a_kernel():
    x, out, scratch = (tirx.decl_buffer((600,), "float32", layout=None) for _ in range(3))

    def copy(source, destination):
        at = tirx.Var("at", "int32")
        store = tirx.BufferStore(destination, source[(at * 7 + 1) % 600], [at])
        return tirx.For(at, 0, 600, tirx.ForKind.SERIAL, store)

    body = tirx.SeqStmt([tirx.AllocBuffer(scratch), copy(x, scratch), copy(scratch, out)])
    func = tirx.PrimFunc([x, out], body).with_attr("tirx.is_scheduled", True)
    mod = graphs.module(
        lambda y: relax.call_tir(relax.BlockBuilder.current().add_func(func, "own"), [y], y.ty),
        x=(600,),
    )
    assert listed(mod)
    graphs.compile_checked(mod)
