"""The assembly of a tile's reduction, for each pipeline, against plain loops under an emulator."""

import itertools
import random
import re
import subprocess

import pytest
import tvm
from support.trials import Trial

import tvm_ext
from tvm_ext.kernels import registry
from tvm_ext.kernels.lowering.neon import tiles
from tvm_ext.kernels.lowering.neon.assembly import Assembly
from tvm_ext.kernels.lowering.neon.products import PASSED, Loop, Reduction, chunk_of
from tvm_ext.workloads import Conv2D, Dense, Step
from tvm_ext.workloads.operands import with_dtype

# Each factor ends where a page that cannot be read begins. Small integers make the sums exact.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#define FILLED(type, name, count) type* name = (type*)edge(4 * (count)) - (count); \\
  for (long at = 0; at < (count); at++) name[at] = rand() % 5 - 2;
static char* edge(long least) {
  long bytes = (least + 65535) / 65536 * 65536;
  char* room = mmap(0, bytes + 65536, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(room + bytes, 65536, PROT_NONE);
  return room + bytes;
}
"""
CHECK = """
int tile{number}(void*, void*, void*, void*, long);
static void check{number}(void) {{
  FILLED({type}, x, {x_count}) FILLED({type}, w, {w_count}) FILLED({type}, bias, {width})
  FILLED({type}, sums, {width} * {count})
  float expected[{width} * {count}];
  int pixels[] = {{{pixels}}};
  for (int p = 0; p < {count}; p++)
    for (int k = 0; k < {width}; k++) {{
      float sum = sums[p * {width} + k] = {first};
      {loops} if ({inside}) sum += x[pixels[p] + {x_at}] * w[k + {w_at}];
      expected[p * {width} + k] = sum;
    }}
  tile{number}(sums, x, w, bias, {passed});
  for (int at = 0; at < {width} * {count}; at++)
    if (sums[at] != expected[at]) return (void)printf("{number}\\n");
}}
"""
PASSED_EXTENT = 3


def drawn_depthwise(rng, lanes):
    count, taps = rng.randint(1, 9), rng.choice([2, 3, 3, 5, 7])
    stride, dilation = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    row = range(rng.choice([0, 0, taps // 2]), rng.choice([99, count * stride + taps // 2]))
    pairs = itertools.product(range(count), range(taps))
    padding = frozenset((p, x) for p, x in pairs if p * stride + x * dilation not in row)
    loops = Loop(rng.choice([PASSED, 1, 3]), 400, lanes * taps), Loop(taps, lanes * dilation, lanes)
    pixels, start = (
        tuple(range(0, lanes * count * stride, lanes * stride)),
        rng.choice(["zero", "bias"]),
    )
    return Reduction(pixels, 1, loops, False, start, True, padding, lanes)


def drawn(rng, lanes):
    blocks = rng.choice([1, 1, 2, 2, 3, 3, 4, 5, 8])
    count = rng.randint(1, (31 - blocks) // (blocks + 1))
    is_plain = rng.random() < 0.4
    apart = rng.choice([1, 2, 3] if is_plain else [lanes, lanes, 8, 24, 333, 2000])
    loops = [Loop(rng.choice([2, 3, 5, 7, 11]) if is_plain else lanes, 1, lanes * blocks)]
    for _ in range(rng.randint(0, 3)):
        weights = loops[0].extent * loops[0].weights + rng.choice([0, 0, 0, 8])
        loops.insert(0, Loop(rng.randint(1, 5), rng.choice([4, 16, 57, 3136]), weights))
    pixels, start = tuple(range(0, count * apart, apart)), rng.choice(["zero", "bias", None])
    return Reduction(pixels, blocks, tuple(loops), rng.random() < 0.2, start, lanes=lanes)


def check_in_c(number, it):
    sized = [each._replace(extent=each.extent or PASSED_EXTENT) for each in it.loops]
    width, loops, last = it.lanes * it.blocks, list(enumerate(sized)), it.loops[-1]
    pairs = itertools.product(range(len(it.pixels)), range(last.extent))
    inside = [(it.pixels[p] + x * last.pixels, x) for p, x in pairs if (p, x) not in it.padding]
    x_first, x_last = min(inside)[0], max(inside)[0] + (it.lanes - 1) * it.is_lanewise
    w_first, w_last = (end(x for _, x in inside) * last.weights for end in (min, max))
    return CHECK.format(
        type="float" if it.lanes == 4 else "__fp16",
        number=number,
        width=width,
        passed=PASSED_EXTENT,
        inside=" && ".join(
            ["1", *(f"(p != {p} || i{loops[-1][0]} != {x})" for p, x in it.padding)]
        ),
        count=len(it.pixels),
        pixels=", ".join(map(str, it.pixels)),
        x_count=x_last - x_first + 1 + sum((x.extent - 1) * x.pixels for x in sized[:-1]),
        w_count=w_last - w_first + width + sum((x.extent - 1) * x.weights for x in sized[:-1]),
        first={"zero": "0", "bias": "bias[k]", None: "p - k"}[it.start],
        loops="".join(f"for (int i{n} = 0; i{n} < {x.extent}; i{n}++) " for n, x in loops),
        x_at=" + ".join(
            [f"{-x_first} + k * {it.is_lanewise:d}", *(f"i{n} * {x.pixels}" for n, x in loops)]
        ),
        w_at=" + ".join([str(-w_first), *(f"i{n} * {x.weights}" for n, x in loops)]),
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.full) for x in (1, 2, 3))])
@pytest.mark.parametrize("pipeline", tiles.WRITERS)
def test_any_reduction_is_exact_and_reads_nothing_past_its_factors(pipeline, seed, tmp_path):
    rng = random.Random(f"{pipeline} {seed}")
    chunks = list(
        filter(
            None,
            (
                chunk_of(draw(rng, rng.choice([4, 4, 8])))
                for draw in [drawn, drawn, drawn_depthwise] * 20
            ),
        )
    )
    assert len(chunks) > 45
    functions, checks = ['target triple = "aarch64-linux-gnu"'], []
    for number, chunk in enumerate(chunks):
        code = Assembly(chunk.reduction)
        tiles.WRITERS[pipeline](code, chunk)
        places = [at * chunk.reduction.lanes for at in range(chunk.reduction.sums)]
        functions.append(code.function(f"tile{number}", places))
        checks.append(check_in_c(number, chunk.reduction))
    calls = "".join(f"check{number}();" for number in range(len(chunks)))
    text = "\n".join(functions).replace("nounwind", 'nounwind "target-features"="+fullfp16"')
    (tmp_path / "tiles.ll").write_text(text)
    (tmp_path / "main.c").write_text("".join([DRIVER, *checks, f"int main(void) {{ {calls} }}"]))
    tvm.runtime.load_module(str(tmp_path / "tiles.ll")).write_to_file(str(tmp_path / "tiles.o"))
    link = ["aarch64-linux-gnu-gcc", "-static", "main.c", "tiles.o", "-o", "run"]
    subprocess.run(link, cwd=tmp_path, check=True)
    wrong = subprocess.check_output(["qemu-aarch64", "run"], cwd=tmp_path).split()
    assert [chunks[int(number)].reduction for number in wrong] == []


BIAS = (Step("bias"), Step("relu"))


@pytest.mark.parametrize(
    "workload",
    [
        Conv2D((1, 24, 9, 11), 20, (1, 1), epilogue=BIAS),
        Conv2D((1, 16, 13, 23), 28, (3, 3), (2, 2), (1, 1, 1, 1), epilogue=BIAS),
        Conv2D((1, 32, 13, 19), 32, (3, 3), padding=(1, 1, 1, 1)),
        Conv2D((1, 3, 30, 41), 16, (7, 7), (2, 2), (3, 3, 3, 3)),
        Conv2D((1, 32, 9, 9), 32, (3, 3), groups=2),
        Conv2D((1, 16, 14, 30), 16, (3, 3), padding=(1, 1, 1, 1), groups=16, epilogue=BIAS),
        Conv2D((1, 16, 15, 15), 16, (5, 5), (2, 2), (2, 2, 2, 2), groups=16),
        Dense((5, 64), 40),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "prefetch"), [("float32", True), ("float16", False)])
def test_usual_layers_leave_no_product_to_llvm(workload, dtype, prefetch):
    """Else they would be right, but load each pixel's floats one at a time."""
    target = tvm_ext.target("cortex-a76", precision=dtype)
    workload = with_dtype(workload, dtype)
    best = registry.implementations(workload, target)[0]
    trial = Trial(best, workload, target, knobs={"prefetch": prefetch})
    script = trial.func.script(show_meta=True)
    assert "pragma_import_llvm" in script
    assert ("prfm" in script) == (prefetch and "prefetch" in trial.program.cfg.knobs)
    assert not re.search(r"\* (T.Cast\(\S+ )?weight", script)
