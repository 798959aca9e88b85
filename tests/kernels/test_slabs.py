"""Long sums, cut into slabs whose weights stay in L1."""

import random
import re
from dataclasses import replace

import pytest
import tvm
from support import sweep
from support.kernels import Case, named
from support.onnx_models import normal
from support.open_models import Graph
from support.references import assert_match, onnx_runtime

import tvm_ext
from tvm_ext import targets
from tvm_ext.hardware.cpus import KIB, PRESETS
from tvm_ext.workloads import Conv2D

#: Planned as for AVX-512. LLVM splits the vectors if this machine's are narrower.
WIDE = replace(targets.cpu(tvm_ext.target("host")), lanes=16, registers=32, cores=2, l1=32 * KIB)


@pytest.mark.parametrize("seed", range(8))
def test_a_pointwise_layer_with_any_slabs(seed):
    rng, target = random.Random(seed), tvm_ext.target(WIDE)
    shape = (rng.randint(1, 2), rng.choice([288, 384, 728]), rng.randint(1, 9), rng.randint(1, 13))
    strides, steps = (rng.randint(1, 2),) * 2, rng.choice(sweep.EPILOGUES)
    conv = Conv2D(shape, rng.randint(17, 150), (1, 1), strides, epilogue=steps)
    implementation = named("conv2d.pointwise", conv, target)
    counts = Case(implementation, conv, target).kernel.cfg["slabs"].candidates
    case = Case(implementation, conv, target, seed, {"slabs": rng.choice(counts[1:])})
    case.check(case.run())


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (3, 2)])
def test_at_open_sizes(side, stride):
    g = Graph()
    proto = g.model({"x": 4}, g.conv("x", 1024, 128, side, strides=[stride] * 2))
    target = tvm_ext.target(replace(WIDE, l2=512 * KIB), winograd=False)
    model = tvm_ext.compile(proto, target, shapes={"x": ("n", 1024, "h=14", "w=14")})
    (conv,) = (each for each in model.layers if each.workload)
    assert "totals" in conv.prim_func.script()
    for shape in ((1, 1024, 14, 14), (2, 1024, 1, 1), (1, 1024, 9, 31)):
        assert_match(model.run(x := normal(*shape)), onnx_runtime(proto, x), 1e-5)


@pytest.mark.parametrize("tile", [(4, 4), (6, 4), (7, 2)])
def test_a_tile_stores_its_sums_once_for_each_slab(tile):
    conv = Conv2D((1, 512, 7, 7), 128, (3, 3), padding=(1, 1, 1, 1))
    target = tvm_ext.target(replace(PRESETS["avx512"], cores=2))
    knobs = {"tile": tile, "slabs": 32, "band_rows": 7}
    func = Case(named("conv2d.direct", conv, target), conv, target, knobs=knobs).func
    code = tvm.tirx.build(func.with_attr("global_symbol", "main"), target).inspect_source("s")
    loops = [body for _, body in re.findall(r"(?s)(\.LBB\w+):((?:(?!\.LBB).)*)\1\n", code)]
    summing = [each for each in loops if "vfmadd" in each]
    assert summing
    assert not any(re.search(r"vmov\w+\s+%zmm\d+, [^%]*\(", each) for each in summing)
