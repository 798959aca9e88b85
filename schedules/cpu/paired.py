"""1x1 convolutions and dense layers by Winograd's inner product, which trades FMAs for additions.

    x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2

The last terms are summed once for each pixel, and once for each output channel. A pair then takes
one FMA and two additions, which pays on a CPU whose adders are pipes of their own. Of a tile's two
blocks, one takes a pair so and the other plainly, in turns, so that both kinds of pipe are busy.

The sums would lose the smaller of x and w, so both are scaled to about 1, by powers of two: each
input channel by its largest weight, each output channel by its weights, each pixel by its largest
value. The error is then relative to a pixel's largest term. Channels also get scattered signs,
since after a relu the products x1 x2 would otherwise pile up.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import pad_axis
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import loops, written
from tvm_ext.schedules.cpu.paired_tiling import Layer, Product, choose
from tvm_ext.schedules.x86 import paired_tile
from tvm_ext.schedules.x86.paired_tile import BLOCKS, LANES, PIXEL_RUN, PIXELS, WEIGHT_RUN
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.integers import ceil_div
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Dense, GatedConv2D

VERSION = 1

_WIDTH = BLOCKS * LANES
#: About the mean size of a pixel's values, once the largest is between 1 and 2.
_WEIGHTS_SIZE = 0.25
#: Its multiples of the squares have no period that a layer's channels could share.
_GOLDEN = (5**0.5 - 1) / 2
#: Of a float's bits: the exponent's, those of 1, and those of the largest power with an inverse.
_EXPONENT, _ONE, _LARGEST = 0xFF << 23, 0x7F << 23, 0xFD << 23


def _power_of_two(sizes: np.ndarray) -> np.ndarray:
    """One near each size, or 1 for a zero."""
    return np.ldexp(np.float32(1), np.clip(np.frexp(sizes)[1], -126, 126))


def pack(cfg: Config, layer: Layer, weight: np.ndarray) -> np.ndarray:
    """The inputs' factors, the outputs' scales, the outputs' sums of -w1 w2, and the panels.

    A panel is (two chunks of inputs, lane, which chunk, block, lane). A lane's two are a pair.
    """
    matrix = pad_axis(pad_axis(weight.reshape(layer.out_channels, -1), 0, _WIDTH), 1, 2 * LANES)
    finite = np.where(np.isfinite(matrix), matrix, 0)
    largest = np.abs(finite).max(axis=0)
    factors = _power_of_two(largest)
    factors[np.arange(len(factors)) ** 2 * _GOLDEN % 1 < 0.5] *= -1
    finite /= factors
    sizes = np.sqrt(np.einsum("oi,oi->o", finite, finite, dtype=np.float64) / len(factors))
    scales = _power_of_two(sizes / _WEIGHTS_SIZE)
    scaled = matrix / factors / scales[:, None]
    panels = scaled.reshape(-1, BLOCKS, LANES, len(factors) // (2 * LANES), 2, LANES)
    turns = panels.reshape(*panels.shape[:5], -1, BLOCKS)
    sums = np.einsum("pblstb,pblstb->pbl", *np.moveaxis(turns, 4, 0), dtype=np.float64)
    # An input that no weight reads sets no pixel's scale, and an output of no weights is exact.
    pieces = (factors * (largest > 0), scales * (sizes > 0), -sums)
    flat = [each.ravel() for each in (*pieces, panels.transpose(0, 3, 5, 4, 1, 2))]
    return np.concatenate(flat, dtype=np.float32)


def _folded(code: Code, vector: Expr, join: Callable[[Expr, Expr], Expr], kept: int) -> Expr:
    """In each lane, `join` of all the lanes whose numbers agree with its own modulo `kept`."""
    step = LANES
    while (step := step // 2) >= kept:
        vector = code.let(vector)
        vector = join(vector, vectors.shuffle([vector], (at ^ step for at in range(LANES))))
    return code.let(vector)


class _Kernel:
    """Writes the tasks. Each scales a band of pixels into L2, and runs its panels over that."""

    def __init__(self, cfg: Config, layer: Layer, code: Code, refs: Sequence[Ref]) -> None:
        self.cpu, self.layer, self.code = cfg.hardware, layer, code
        self.product, self.tiling = Product.of(layer), choose(cfg, layer)
        self.data, self.weights, *self.operands, self.out = refs
        self.gate = self.operands.pop(0) if isinstance(layer, GatedConv2D) else None
        self.rows = code.held(self.product.rows)
        # A dense layer's rows are images of one pixel.
        self.sides, self.out_sides = (
            (1, 1) if isinstance(layer, Dense) else tuple(map(code.held, shape[2:]))
            for shape in (layer.shape, layer.out_shape)
        )

    def write(self) -> None:
        code, product, tiling = self.code, self.product, self.tiling
        cut = product.bands(self.cpu, tiling.band_tiles, tiling.parts)
        bands, tiles = map(code.held, cut)
        per_band, per_part = (tiles + bands - 1) // bands, ceil_div(product.panels, tiling.parts)
        usual_bands, usual_tiles = typical(cut)
        #: The bytes of the next slab that each step fetches, so that a band's tiles fetch it all.
        self.fetched = (
            ceil_div(WEIGHT_RUN * FLOAT_BYTES * usual_bands, usual_tiles) * tiling.prefetch
        )
        room = per_band if isinstance(per_band, int) else tiling.band_tiles
        work = loops.planned_work(self.layer.flops) / 2 / LANES
        with written.spread(code, tiling.parts * bands, work) as task:
            self.first, panel = code.let(task % bands * per_band), task // bands * per_part
            count = code.let(tirx.min(tiles - self.first, per_band))
            #: (tile, chunk, pixel, lane).
            self.band = code.local(room * product.steps * PIXEL_RUN)
            #: For each pixel, its sum of -x1 x2 for each block, and its scale.
            self.own = code.local(room, PIXELS, BLOCKS + 1)
            #: (tile, pixel, block, lane).
            self.sums = code.local(room * PIXELS * _WIDTH)
            with code.loop(count) as tile:
                band = self.band.after(tile * product.steps * PIXEL_RUN)
                self._scale(tile, band, self._copy(tile, band))
            with (
                code.loop(tirx.min(product.panels - panel, per_part)) as at,
                code.loop(tiling.slabs) as slab,
                code.loop(count) as tile,
            ):
                self._multiply(panel + at, slab, tile)

    def _place(self, tile: Index, pixel: Index) -> tuple[Index, Index]:
        """Its image, and its place in that. Beyond the last pixel, a tile repeats that one."""
        row = (self.first + tile) * PIXELS + pixel
        row = written.clamped(row, self.rows, self.product.rows % PIXELS != 0)
        if isinstance(self.layer, Dense):
            return row, 0
        area = math.prod(self.out_sides)
        return (0, row) if self.layer.shape[0] == 1 else (row // area, row % area)

    def _copy(self, tile: Index, band: Ref) -> Ref:
        """Fill in a tile's inputs times their factors. Returns their largest exponents by lane."""
        code, chunks, area = self.code, ceil_div(self.product.depth, LANES), math.prod(self.sides)
        largest, zeros = (
            code.local(PIXELS * LANES, dtype="int32"),
            vectors.splat(written.ZERO, LANES),
        )
        places = []
        for pixel in range(PIXELS):
            image, at = self._place(tile, pixel)
            if not isinstance(self.layer, Dense) and self.layer.strides != (1, 1):
                (down, across), width = self.layer.strides, self.out_sides[1]
                at = at // width * down * self.sides[1] + at % width * across
            places.append([code.let(code.index(each)) for each in (image, at)])
            largest.store(pixel * LANES, vectors.cast(zeros, "int32"))
            if chunks % 2:
                band.store((chunks * PIXELS + pixel) * LANES, zeros)
        for first, count in code.pieces(self.product.depth, LANES):
            chunk = first // LANES
            for pixel, (image, at) in enumerate(places):
                value = self.data.load(((image * chunks + chunk) * area + at) * LANES, LANES)
                if self.gate:
                    value *= self.gate.load((image * chunks + chunk) * LANES, LANES)
                if count < LANES:
                    kept = (at if at < count else LANES for at in range(LANES))
                    value = vectors.shuffle([value, zeros], kept)
                value = code.let(value * self.weights.load(chunk * LANES, LANES))
                band.store((chunk * PIXELS + pixel) * LANES, value)
                bits = vectors.bits_as(value, "int32")
                exponent = bits & vectors.like(_EXPONENT, bits)
                largest.store(pixel * LANES, tirx.Max(largest.load(pixel * LANES, LANES), exponent))
        return largest

    def _scale(self, tile: Index, band: Ref, largest: Ref) -> None:
        code, inverses, pairs = self.code, [], self.code.local(PIXELS * LANES)
        for pixel in range(PIXELS):
            bits = _folded(code, largest.load(pixel * LANES, LANES), tirx.Max, 1)
            bits = code.let(tirx.Min(bits, vectors.like(_LARGEST, bits)))
            scale, inverse = (
                tirx.reinterpret(vectors.typed("float32", LANES), each)
                for each in (bits, vectors.like(2 * _ONE, bits) - bits)
            )
            self.own[tile, pixel, BLOCKS] = vectors.part(scale, 0, 1)
            inverses.append(code.let(inverse))
            pairs.store(pixel * LANES, vectors.splat(written.ZERO, LANES))
        with code.loop(self.product.steps) as step:
            for pixel, inverse in enumerate(inverses):
                places = [((2 * step + half) * PIXELS + pixel) * LANES for half in (0, 1)]
                x1, x2 = values = [code.let(band.load(at, LANES) * inverse) for at in places]
                for at, value in zip(places, values, strict=True):
                    band.store(at, value)
                pairs.store(pixel * LANES, pairs.load(pixel * LANES, LANES) - x1 * x2)
        for pixel in range(PIXELS):
            totals = _folded(code, pairs.load(pixel * LANES, LANES), tirx.Add, BLOCKS)
            for block in range(BLOCKS):
                self.own[tile, pixel, block] = vectors.part(totals, block, 1)

    def _multiply(self, panel: Index, slab: Expr, tile: Index) -> None:
        """One slab of a panel, which stays in L1, by one tile."""
        code, steps = self.code, self.product.steps
        scales, outputs = steps * 2 * LANES, self.product.panels * _WIDTH
        with code.when(slab == 0), code.unrolled(PIXELS) as pixel, code.unrolled(BLOCKS) as block:
            of_weights = self.weights.load(scales + outputs + panel * _WIDTH + block * LANES, LANES)
            start = of_weights + vectors.splat(self.own[tile, pixel, block], LANES)
            self.sums.store((tile * PIXELS + pixel) * _WIDTH + block * LANES, start)
        per_slab = ceil_div(steps, self.tiling.slabs)
        step = slab * per_slab
        weights = self.weights[scales + 2 * outputs + (panel * steps + step) * WEIGHT_RUN]
        firsts = self.sums[tile * PIXELS * _WIDTH], self.band[(tile * steps + step) * PIXEL_RUN]
        ahead = per_slab * (WEIGHT_RUN * FLOAT_BYTES + tile * self.fetched)
        count = tirx.min(steps - step, per_slab)
        code.add(paired_tile.add_products(*firsts, weights, count, ahead, self.fetched))
        with code.when(slab == self.tiling.slabs - 1):
            for block in range(BLOCKS):
                self._finish(panel * _WIDTH + block * LANES, tile, block, scales)

    def _finish(self, first: Expr, tile: Index, block: int, scales: int) -> None:
        """Store a tile's `block`, which begins with the output channel `first`."""
        code, layer = self.code, self.layer
        channels, area = ceil_div(layer.out_channels, LANES) * LANES, math.prod(self.out_sides)
        with code.when(first < channels), code.unrolled(PIXELS) as pixel:
            image, at = self._place(tile, pixel)
            start = (image * channels + first) * area + at * LANES
            with code.lanes(LANES) as lane:
                total = self.sums[(tile * PIXELS + pixel) * _WIDTH + block * LANES + lane]
                total = total * self.weights[scales + first + lane] * self.own[tile, pixel, BLOCKS]
                self.out[start + lane] = epilogue.apply(
                    layer.epilogue, total, self.operands, [start + lane], first + lane
                )


def compute(cfg: Config, layer: Layer, *inputs: te.Tensor) -> te.Tensor:
    """The product and its epilogue."""

    def write(code: Code, *refs: Ref) -> None:
        _Kernel(cfg, layer, code, refs).write()

    size = Product.of(layer).rows * ceil_div(layer.out_channels, LANES) * LANES
    return coding.written("paired", write, list(map(written.flat, inputs)), [([size], "float32")])
