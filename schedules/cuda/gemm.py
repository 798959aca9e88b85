"""The one product under convolutions, dense layers and matmul. Its left side is never stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cuda import cores, gemm_tiling, launch
from tvm_ext.schedules.cuda.expressions import Scalar, number
from tvm_ext.schedules.cuda.gemm_tiling import ROW_BYTES, Sizes
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.work_items import ceil_div
from tvm_ext.support.sizes import capped
from tvm_ext.workloads import Step
from tvm_ext.workloads.epilogue import TENSOR_STEPS, Epilogue
from tvm_ext.workloads.views import View

#: The bytes that one asynchronous copy brings.
PIECE = 16


@dataclass(frozen=True)
class Windows:
    """Rows that are windows on an image, each with its `corner(row)` as (y, x).

    Element k lies `shift(y, x, k)` after its row's start, if the image `has(y, x, k)`, and is
    otherwise zero. No image has a window far above it.
    """

    corner: Callable[[Expr], tuple[Scalar, Scalar]] = lambda _: (0, 0)
    shift: Callable[[Expr, Expr, Expr], Scalar] = lambda y, x, k: k
    has: Callable[[Expr, Expr, Expr], Scalar] = lambda *_: True


@dataclass(frozen=True)
class Side:
    """Rows that `start(batch, row)` in `tensor`. Each `piece` bytes are adjacent and aligned."""

    tensor: te.Tensor
    start: Callable[[Expr, Expr], Scalar]
    windows: Windows | None = None
    piece: int = PIECE

    @classmethod
    def of(cls, tensor: te.Tensor, view: View) -> "Side":
        return cls(tensor, lambda batch, row: view.at(batch, row, 0))


def in_pieces(count: int, dtype: str, piece: int = PIECE) -> int:
    """`count` elements, rounded up to whole pieces."""
    each = piece // (2 if dtype == "float16" else 4)
    return ceil_div(count, each) * each


def aligned(tensor: te.Tensor, view: View, shape: tuple[int, int, int]) -> Side:
    """A stack of matrices whose rows come in whole pieces: as it lies, or else a padded copy."""
    batch, rows, columns = shape
    flat, each = layouts.reshaped(tensor, (view.size,)), in_pieces(1, tensor.dtype)
    starts = (view.offset, view.row, columns, *(stride for _, stride in view.batch))
    if view.column == 1 and work_items.common_factor(*starts) % each == 0:
        return Side.of(flat, view)

    def element(matrix: Expr, row: Expr, column: Expr) -> Expr:
        zero = tirx.const(0, tensor.dtype)
        return tirx.if_then_else(column < columns, flat[view.at(matrix, row, column)], zero)

    padded = (batch, rows, in_pieces(columns, tensor.dtype))
    return Side.of(te.compute(padded, element, f"{tensor.op.name}_rows"), View.plain(*padded))


def product(
    cfg: Config,
    sizes: Sizes,
    sides: tuple[Side, Side],
    steps: Epilogue,
    operands: Sequence[te.Tensor],
    *,
    constant_weights: bool = False,
    grouped: bool = False,
    scale: float = 1.0,
    gate: Side | None = None,
) -> te.Tensor:
    """The epilogue of `scale` * left @ right.T. `grouped` results lie side by side.

    Each element of the left side is first multiplied by that of `gate`.
    """
    tiling, (left, right) = gemm_tiling.choose(cfg, sizes), sides
    size, dtype = sizes.batch * sizes.rows * sizes.columns, str(left.tensor.dtype)
    # Without clusters, the parts of the sums meet in a second kernel.
    parts = 1 if tiling.clustered else tiling.splits

    def out_at(batch: Expr, row: Expr, column: Expr, part: Expr) -> Expr:
        line = row * sizes.batch + batch if grouped else batch * sizes.rows + row
        return part * size + line * sizes.columns + column

    constants = {
        name: getattr(sizes, name) for name in ("batch", "rows", "columns", "terms", "lanes")
    }
    constants |= {name: value for name, value in vars(tiling).items() if name != "core"}
    constants["steps"] = ceil_div(capped(ROW_BYTES, sizes.terms * sizes.element_bytes), 32)
    constants |= {"left_piece": left.piece, "constant_weights": constant_weights}
    constants |= {"windowed": left.windows is not None, "gated": gate is not None}
    windows = left.windows or Windows()
    tiles = {"rows": tiling.height, "columns": tiling.width}
    layer = launch.Layer({"left": left.tensor, "right": right.tensor}, constants, tiles)
    layer.members.append(f"using Core = {tiling.core.name};")
    layer.define("left_at", "batch row", left.start)
    layer.define("left_y", "row", lambda row: windows.corner(row)[0])
    layer.define("left_x", "row", lambda row: windows.corner(row)[1])
    layer.define("left_shift", "y x k", windows.shift)
    layer.define("has_left", "y x k", windows.has, "bool")
    layer.define("right_at", "batch row", right.start)
    layer.define("out_at", "batch row column part", out_at)
    layer.members.append(f"static DEVICE float scale() {{ return {number(scale)}; }}")
    if gate:
        layer.tensors["gate"] = gate.tensor
        layer.define("gate_at", "batch row", gate.start)
    if tiling.core.warps > 1:
        layer.preamble = cores.wgmma_source(tiling.width // tiling.warps_across)
    cluster = tiling.splits // parts
    grid = launch.Grid(tiling.blocks(sizes), tiling.threads, tiling.shared_bytes, cluster)
    if parts == 1:
        layer.finish_with(steps, operands, exact=sizes.precision == "float32")
        return launch.stage("gemm", layer, grid, size, dtype)
    layer.finish_with((), (), exact=True)
    sums = launch.stage("gemm", layer, grid, parts * size, "float32")
    channels = sizes.columns * (sizes.batch if grouped else 1)
    return _finished(
        sums,
        parts,
        (sizes.rows * (1 if grouped else sizes.batch), channels),
        steps,
        operands,
        dtype,
    )


def _finished(
    sums: te.Tensor,
    parts: int,
    shape: tuple[int, int],
    steps: Sequence[Step],
    operands: Sequence[te.Tensor],
    dtype: str,
) -> te.Tensor:
    whole = [step.kind in TENSOR_STEPS for step in steps if step.takes_operand]
    flat = [layouts.reshaped(it, shape) if w else it for it, w in zip(operands, whole, strict=True)]

    def element(row: Expr, column: Expr) -> Expr:
        terms = [sums[(part * shape[0] + row) * shape[1] + column] for part in range(parts)]
        total = epilogue.apply(tuple(steps), work_items.tree(terms), flat, (row, column), column)
        return total.astype(dtype)

    return te.compute(shape, element, "out")
