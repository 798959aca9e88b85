"""Recurrent layers: one kernel, launched for each step, with a team for each hidden unit.

Only the end of a kernel orders all work-groups, and one group alone would read the weights slowly.
"""

from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.schedules import gates
from tvm_ext.schedules.gpu import work_items, written
from tvm_ext.schedules.gpu.work_items import ceil_div, covering
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.workloads import Recurrent
from tvm_ext.workloads.recurrent import GATES

VERSION = 1


def pack(
    cfg: Config, layer: Recurrent, weights: np.ndarray | Sequence[np.ndarray]
) -> np.ndarray | list[np.ndarray]:
    """A row for each unit of each gate."""
    if isinstance(weights, Sequence):
        return [each.transpose(1, 0) for each in weights]
    return weights.transpose(1, 0)


def compute(cfg: Config, layer: Recurrent, *inputs: te.Tensor) -> Sequence[te.Tensor]:
    """The outputs of all steps, and the final states."""
    gpu, hidden, count = work_items.gpu_of(cfg), layer.hidden, len(layer.outputs) - 1
    lanes, sizes = work_items.vector_width(gpu, hidden), written.team_sizes(gpu)
    size = cfg.define_knob("team", sizes, min(covering(hidden // lanes), gpu.warp, sizes[-1]))
    width = GATES[layer.cell]

    def write(code: Code, data: Ref, *rest: Ref) -> None:
        starts, weights, (out, *finals) = rest[:count], rest[count : -count - 1], rest[-count - 1 :]

        def step(time: Index, before: "Index | None") -> None:
            with written.teams(code, gpu, layer.batch * hidden, size) as team:
                row, unit = team.job // hidden, team.job % hidden

                def state(at: Index) -> tirx.Expr:
                    return starts[0][row, at] if before is None else out[before, row, at]

                products, sums = written.zeros(code, width, lanes), written.zeros(code, width)
                with code.loop(ceil_div(hidden, size * lanes)) as turn:
                    first = (turn * size + team.member) * lanes
                    with code.when(first < hidden):
                        for gate in range(width):
                            is_new = layer.cell == "gru" and gate == 2
                            line = unit if is_new else gate * hidden + unit
                            with code.lanes(lanes) as lane:
                                term = state(first + lane) * weights[is_new][line, first + lane]
                                products[gate, lane] = products[gate, lane] + term
                for gate in range(width):
                    sums[gate] = work_items.tree([products[gate, lane] for lane in range(lanes)])
                team.add_up(sums)
                with code.when(tirx.all(team.real, team.member == 0)):
                    if layer.cell == "gru":
                        sums[2] = sums[2] + weights[2][unit]
                    cells = (starts if before is None else finals)[1:]
                    gates.update(
                        layer.cell,
                        [gates.Place(sums, gate) for gate in range(width)],
                        [data[time, row, gate * hidden + unit] for gate in range(width)],
                        [state(unit), *(cell[row, unit] for cell in cells)],
                        [gates.Place(final, row, unit) for final in finals],
                    )
                    out[time, row, unit] = finals[0][row, unit]

        start, onwards = (layer.steps - 1, -1) if layer.backwards else (0, 1)
        step(start, None)
        if layer.steps != 1:
            with code.loop(layer.steps - 1) as done:
                step(start + (done + 1) * onwards, start + done * onwards)

    return coding.written("recurrent", write, inputs, [(x.shape, "float32") for x in layer.outputs])
