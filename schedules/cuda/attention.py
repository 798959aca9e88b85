"""Attention as one kernel, whose scores never leave the registers."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cuda import cores, gemm, launch
from tvm_ext.schedules.cuda.expressions import Scalar, number
from tvm_ext.schedules.cuda.gemm_tiling import ROW_BYTES
from tvm_ext.schedules.gpu.work_items import ceil_div, common_factor, gpu_of
from tvm_ext.support.sizes import capped, is_open, typical
from tvm_ext.workloads import Attention

VERSION = 1

#: Beyond this, a warp's sums do not fit its registers.
_DEEPEST_VALUE = 256
_ZEROED = {
    "": "false",
    "empty": "total == 0",
    "nan": "!(total > 0)",
    "given": "zeroed[zeroed_at(head, query, 0)]",
}


@dataclass(frozen=True)
class _Tiling:
    """A block's warps along the queries and along the keys, and the keys of each in a turn."""

    warps_down: int
    warps_across: int
    keys_each: int

    def turns(self, layer: Attention) -> int:
        return ceil_div(layer.keys, self.warps_across * self.keys_each)

    def blocks(self, layer: Attention) -> int:
        return layer.heads * ceil_div(layer.queries, 16 * self.warps_down)

    def shared_bytes(self, layer: Attention) -> int:
        each = ROW_BYTES // (2 if layer.dtype == "float16" else 4)
        key, value = (ceil_div(n, each) * ROW_BYTES for n in (layer.depth, layer.value_depth))
        staged = capped(2, self.turns(layer)) * self.warps_across * self.keys_each * (key + value)
        sums = 4 * (ceil_div(layer.value_depth, 16) * 16 + 8) * self.warps_across
        return max(16 * self.warps_down * key + staged, 16 * self.warps_down * sums)


def _tilings(gpu: Gpu, layer: Attention) -> list[_Tiling]:
    found = itertools.starmap(_Tiling, itertools.product((1, 2, 4, 8), (1, 2, 4), (16, 32, 64)))
    small = (each for each in found if each.warps_down * each.warps_across <= 8)
    return [each for each in small if each.shared_bytes(layer) <= gpu.shared_memory]


def _core(precision: str, gpu: Gpu) -> cores.Core | None:
    return next((each for each in cores.available(gpu, precision) if each.chains), None)


def applies(precision: str, gpu: Gpu, layer: Attention) -> bool:
    if is_open((layer.depth, layer.value_depth)):
        return False
    fits = layer.value_depth <= _DEEPEST_VALUE and bool(_tilings(gpu, layer))
    return fits and _core(precision, gpu) is not None


def _cost(precision: str, gpu: Gpu, layer: Attention, tiling: _Tiling) -> float:
    """The busiest compute unit's time, in cycles."""
    core = _core(precision, gpu)
    assert core
    per_core, depths = ceil_div(tiling.blocks(layer), gpu.cores), layer.depth + layer.value_depth
    warps = tiling.warps_down * tiling.warps_across
    # A warp has a quarter of the unit to itself at most.
    one_warp = 16 * tiling.keys_each * (depths * 8 / core.rate + 0.4) + 2 * layer.value_depth
    loading = tiling.warps_across * tiling.keys_each * depths * (2 + 2 * (core.rate < 1024)) / 40
    resident = max(min(per_core, gpu.shared_memory // tiling.shared_bytes(layer), 16 // warps), 1)
    busy = per_core * math.hypot(one_warp * warps / 4, loading)
    waiting = (one_warp + 400) * per_core / resident
    return tiling.turns(layer) * math.hypot(busy, waiting)


def compute(precision: str, cfg: Config, layer: Attention, *inputs: te.Tensor) -> te.Tensor:
    """An input whose rows are not aligned is copied first."""
    gpu, given = gpu_of(cfg), dict(zip((each.name for each in layer.inputs), inputs, strict=True))
    options, core = _tilings(gpu, layer), _core(precision, gpu)
    assert core
    best = min(options, key=functools.partial(_cost, precision, gpu, typical(layer)))
    listed = [astuple(each) for each in _tilings(gpu, typical(layer))]
    tiling = _Tiling(*cfg.define_knob("tile", listed, astuple(best)))
    # A record is made at the typical sizes, whose keys may need only one stage.
    tiling = tiling if tiling in options else best
    shapes = {
        "query": (layer.heads, layer.queries, layer.depth),
        "key": (layer.heads, layer.keys, layer.depth),
        "value": (layer.heads, layer.keys, layer.value_depth),
    }
    sides = {name: gemm.aligned(given[name], layer.view(name), it) for name, it in shapes.items()}
    places: dict[str, Callable[..., Scalar]] = {
        name: lambda head, row, _, side=side: side.start(head, row) for name, side in sides.items()
    }
    places |= {name: layer.view(name).at for name in (*given, "out") if name not in sides}
    out = layer.view("out")
    starts = (out.offset, out.row, layer.value_depth, *(stride for _, stride in out.batch))
    constants = vars(tiling) | {
        "queries": layer.queries,
        "keys": layer.keys,
        "depth": gemm.in_pieces(layer.depth, layer.dtype),
        "value_depth": layer.value_depth,
        "padded_value_depth": gemm.in_pieces(layer.value_depth, layer.dtype),
        "stages": capped(2, tiling.turns(layer)),
        "lanes": common_factor(4, *starts) if out.column == 1 else 1,
    }

    def keys_seen(query: Expr) -> Scalar:
        causal = layer.diagonal is not None
        return tirx.min(query + (layer.diagonal or 0) + 1, layer.keys) if causal else layer.keys

    tensors = given | {name: side.tensor for name, side in sides.items()}
    described = launch.Layer(dict(tensors), constants, {"queries": 16 * tiling.warps_down})
    described.members.append(f"using Core = {core.name};")
    for name, at in places.items():
        described.define(f"{name}_at", "head row column", at)
    described.define("keys_seen", "query", keys_seen)
    described.members += [
        f"DEVICE float score(float x, int head, int query, int key) const {{ {_score(layer)} }}",
        "DEVICE bool is_zeroed(float total, int head, int query) const "
        f"{{ return {_ZEROED[layer.zeroed]}; }}",
    ]
    threads = 32 * tiling.warps_down * tiling.warps_across
    grid = launch.Grid(tiling.blocks(layer), threads, tiling.shared_bytes(layer))
    return launch.stage("attention", described, grid, out.size, layer.dtype)


def _score(layer: Attention) -> str:
    scaled, mask = f"x * {number(layer.scale)}", "mask[mask_at(head, query, key)]"
    if layer.mask in ("keep", "hide"):
        return f"return {'!' * (layer.mask == 'hide')}{mask} ? {scaled} : {number(layer.fill)};"
    return f"return {scaled} + {mask};" if layer.mask else f"return {scaled};"
