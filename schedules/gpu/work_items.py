"""What every GPU template does with loops: share them among work-items, unroll and vectorise."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.tirx import Expr

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering.open_launches import SPREAD
from tvm_ext.support import sizes
from tvm_ext.support.integers import ceil_div as ceil_div
from tvm_ext.support.sizes import Size, current, terms, typical, whole

_Plan = TypeVar("_Plan")
ZERO = tirx.const(0, "float32")


def gpu_of(cfg: Config) -> Gpu:
    """The description that a GPU template is given."""
    return cast(Gpu, cfg.hardware)


def powers_of_two(most: int) -> list[int]:
    """1, 2, 4 and so on, up to `most`."""
    return [2**power for power in range(max(most, 1).bit_length())]


def covering(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def steadiest(options: Sequence[_Plan], rows: Size, cost: Callable[[_Plan, int], float]) -> _Plan:
    """The cheapest for so many rows. Open ones may also be a quarter or four times the typical."""
    usual = typical(rows)
    weights = {max(usual // 4, sizes.least(rows)): 1, min(4 * usual, sizes.most(rows)): 1, usual: 3}
    costs = {count: [cost(each, count) for each in options] for count in weights}
    best = {count: min(each) for count, each in costs.items()}

    def regret(at: int) -> float:
        return sum(weight * (costs[n][at] / best[n]) ** 2 for n, weight in weights.items())

    return options[min(range(len(options)), key=regret)]


def tree(terms: Sequence[Expr], join: Callable[[Expr, Expr], Expr] = lambda a, b: a + b) -> Expr:
    """`terms` joined in pairs, which shortens both the chain of latencies and that of roundings."""
    middle = len(terms) // 2
    return join(tree(terms[:middle], join), tree(terms[middle:], join)) if middle else terms[0]


def within(position: Expr, size: int) -> Expr:
    """Whether `position` is an index of an axis of `size`."""
    return tirx.all(position >= 0, position < size)


def real_lanes(value: Expr, channel: Expr, channels: int, lanes: int) -> Expr:
    """`value`, or zero in the unspecified lanes past the last channel."""
    return tirx.Select(channel < channels, value, ZERO) if channels % lanes else value


def extent(sch: s_tir.Schedule, loop: LoopRV) -> Size:
    """The length of a loop."""
    return whole(sch.get(loop).extent)


def group_size(cfg: Config, items: Size) -> int:
    """The knob "threads": the size of a work-group whose items do not cooperate."""
    gpu, items = gpu_of(cfg), typical(items)
    groups = powers_of_two(gpu.max_threads)
    # A small launch takes small groups, so that it still reaches every core.
    default = max(size for size in groups if size <= max(gpu.warp, items // (4 * gpu.cores)))
    return cfg.define_knob("threads", groups[-5:], max(default, groups[-5:][0]))


def spread(cfg: Config, sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> LoopRV:
    """Give each iteration of `loops` to one work-item, and return the loop of the items.

    Place a reduction under them first: TVM cannot analyse one that is placed under fused loops.
    """
    return launch(sch, loops, group_size(cfg, math.prod(extent(sch, loop) for loop in loops)))


def launch(sch: s_tir.Schedule, loops: Sequence[LoopRV], threads: int) -> LoopRV:
    """`spread`, in groups of `threads`. Lowering fuses loops whose lengths follow named sizes."""
    if current.get() and not all(isinstance(sch.get(x).extent, tirx.IntImm) for x in loops):
        for loop in loops:
            sch.annotate(loop, SPREAD, threads)
        return loops[-1]
    group, item = sch.split(sch.fuse(*loops), [None, threads])
    sch.bind(group, "blockIdx.x")
    sch.bind(item, "threadIdx.x")
    return item


def bind(sch: s_tir.Schedule, loop: LoopRV, size: int, axis: str) -> LoopRV:
    """Run `loop` along an axis of the work-group, which has `size` items even if it is shorter."""
    if extent(sch, loop) != size:
        _, loop = sch.split(loop, [1, size])
    sch.bind(loop, f"threadIdx.{axis}")
    return loop


def place(sch: s_tir.Schedule, name: str, loop: LoopRV, scope: str = "local") -> list[LoopRV]:
    """Compute a stage under `loop`, in registers or in "shared" memory. Returns its own loops."""
    block = sch.get_sblock(name)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    sch.set_scope(block, 0, scope)
    return list(sch.get_loops(block))[-len(sch.get(block).iter_vars) :]


def flatten(sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> None:
    """Make straight-line code of `loops`, with the last as a vector."""
    *outer, lane = loops
    for loop in outer:
        sch.unroll(loop)
    if extent(sch, lane) in (2, 4, 8):
        sch.vectorize(lane)
    else:
        sch.unroll(lane)


def unroll_by(sch: s_tir.Schedule, loop: LoopRV, most: int) -> tuple[LoopRV, LoopRV]:
    """Split off and unroll up to `most` iterations, so that their loads are in flight together."""
    length = extent(sch, loop)
    outer, inner = sch.split(loop, [None, max(n for n in range(1, most + 1) if length % n == 0)])
    sch.unroll(inner)
    return outer, inner


def common_factor(*given: Size) -> int:
    """The largest number that surely divides them all."""
    return math.gcd(*(n for size in given for n in terms(size).values()))


def vector_width(gpu: Gpu, length: Size) -> int:
    """The widest vector that divides a contiguous run of `length`."""
    return common_factor(gpu.lanes, length)


def elementwise(cfg: Config, sch: s_tir.Schedule, name: str | SBlockRV) -> None:
    """One work-item for each vector along the last axis of a stage."""
    *outer, last = sch.get_loops(name)
    vectors, lane = sch.split(last, [None, vector_width(gpu_of(cfg), extent(sch, last))])
    spread(cfg, sch, [*outer, vectors])
    flatten(sch, [lane])


def in_vectors(sch: s_tir.Schedule, block: SBlockRV, width: int, threads: int) -> None:
    """Each work-item makes `width` adjacent elements, one by one, and stores them at once."""
    store = sch.cache_write(block, 0, "local")
    *outer, last = sch.get_loops(block)
    vectors, lane = sch.split(last, [None, width])
    # The store comes here, since it may have been put after a call that does not list its reads.
    sch.reverse_compute_at(store, vectors, preserve_unit_loops=True)
    sch.unroll(lane)
    flatten(sch, sch.get_loops(store)[-1:])
    launch(sch, [*outer, vectors], threads)


# `te.max` starts from the lowest finite value, which a window of -inf would then return.
largest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b), lambda dtype: tirx.const(-math.inf, dtype), "largest"
)
