"""Norms, with a team of work-items for each row. A row of usual length is read only once."""

import contextlib
import math
from collections.abc import Callable, Iterator

from tvm import te, tirx

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items, written
from tvm_ext.schedules.gpu.work_items import ceil_div, covering
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Norm
from tvm_ext.workloads.base import CHANNEL

VERSION = 1

#: The vectors that an item keeps in registers.
_HELD = 8


def _fixed(value: tirx.Expr) -> Callable[..., tirx.Expr]:
    return lambda *_: value


def compute(cfg: Config, norm: Norm, *inputs: te.Tensor) -> te.Tensor:
    """Across channels it writes NHWC, and reads either that or NCHWc."""
    gpu, length = work_items.gpu_of(cfg), norm.shape[norm.axis]
    rows, pixels = math.prod(norm.shape) // length, math.prod(norm.shape[2:])
    lanes, sizes = work_items.vector_width(gpu, length), written.team_sizes(gpu)
    vectors, blocked = length // lanes, norm.channels and len(inputs[0].shape) == 5
    is_small = typical(rows * vectors) < gpu.saturation
    wanted = covering(ceil_div(typical(vectors), 1 if is_small else 3))
    size = cfg.define_knob("team", sizes, min(wanted, sizes[-1]))
    steps = ceil_div(vectors, size)
    share = 1 / (tirx.convert(length).astype("float32") if is_open(length) else length)

    def write(code: Code, *refs: Ref) -> None:
        parts, rest = refs[: len(norm.inputs)], refs[len(norm.inputs) :]
        with written.teams(code, gpu, rows, size) as team:
            row, holds = team.job, not is_open(steps) and steps <= _HELD
            held = code.shared([steps if holds else 1, lanes], scope="local")

            @contextlib.contextmanager
            def each_vector(loads: bool) -> Iterator[tuple[Index, tirx.Expr]]:
                """Its place among those held, and its first channel."""
                with (code.unrolled if holds else code.loop)(steps) as step:
                    first, slot = (step * size + team.member) * lanes, step if holds else 0
                    with code.when(first < length):
                        if loads or not holds:
                            with code.lanes(lanes) as lane:
                                terms = [x[source(first) + lane] for x in parts]
                                held[slot, lane] = work_items.tree(terms)
                        yield slot, first

            def source(first: tirx.Expr) -> tirx.Expr:
                if not blocked:
                    return row * length + first
                block = row // pixels * ceil_div(length, gpu.lanes) + first // gpu.lanes
                return (block * pixels + row % pixels) * gpu.lanes + first % gpu.lanes

            def means(loads: bool, *terms: Callable[[tirx.Expr], tirx.Expr]) -> list[tirx.Expr]:
                totals = written.zeros(code, len(terms))
                with each_vector(loads) as (slot, _):
                    for at, term in enumerate(terms):
                        own = work_items.tree([term(held[slot, lane]) for lane in range(lanes)])
                        totals[at] = totals[at] + own
                team.add_up(totals)
                return [totals[at] * share for at in range(len(terms))]

            # Asked for now, the scales and shifts arrive while the means are taken.
            roles = [step.role for step in norm.epilogue if step.takes_operand] * holds
            early = {at: code.shared([steps, lanes], scope="local") for at in range(len(roles))}
            for at, role in enumerate(roles):
                with each_vector(False) as (slot, first), code.lanes(lanes) as lane:
                    early[at][slot, lane] = rest[at][
                        row * length * (role != CHANNEL) + first + lane
                    ]

            rough = shift = work_items.ZERO
            if norm.centred:
                # The deviations' own mean takes away the rounding error of a large first one.
                (rough,) = means(True, lambda x: x)
                shift, spread = means(
                    False, lambda x: x - rough, lambda x: (x - rough) * (x - rough)
                )
                spread = tirx.abs(spread - shift * shift)
            else:
                (spread,) = means(True, lambda x: x * x)
            factor = code.shared([1], scope="local")
            factor[0] = tirx.const(1, "float32") / tirx.sqrt(spread + norm.epsilon)
            with code.when(team.real), each_vector(False) as (slot, first):  # noqa: SIM117
                with code.lanes(lanes) as lane:
                    normal, at = (held[slot, lane] - rough - shift) * factor[0], first + lane
                    place = row * length + at
                    given = [_fixed(each[slot, lane]) for each in early.values()] or rest[:-1]
                    rest[-1][place] = epilogue.apply(norm.epilogue, normal, given, [place], at)

    flat = list(map(layouts.flat, inputs))
    return coding.written("norm", write, flat, [([rows * length], "float32")])
