"""Recurrent layers: a loop over time, within which the cores share the hidden units.

Each core keeps to the same units, so its part of the weights stays in its own cache. A register
tile holds all the gates of its units, and finishes them before they reach memory.
"""

from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import pad_axis
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.cpu.written import clamped
from tvm_ext.schedules.gates import Place, update
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Recurrent
from tvm_ext.workloads.recurrent import GATES

VERSION = 1


def choose(cfg: Config, layer: Recurrent) -> tuple[int, int]:
    """Define the knob. Returns a tile's sequences, and its vectors of units."""
    cpu, micro, gates = cfg.hardware, microkernel(cfg.hardware), GATES[layer.cell]
    vectors, batch = ceil_div(layer.hidden, cpu.lanes), typical(layer.batch)

    def cost(option: tuple[int, int]) -> float:
        rows, units = option
        waves = ceil_div(ceil_div(vectors, units), cpu.cores)
        return waves * ceil_div(batch, rows) * micro.step_cost(Tile(rows, gates * units))

    # A single sequence uses each weight once, straight from memory, so it needs no register.
    options = [
        (rows, units)
        for rows in range(1, min(batch, 8) + 1)
        for units in range(1, min(vectors, 8) + 1)
        if micro.fits(Tile(rows, gates * units)) or (rows == 1 and gates * units <= 8)
    ]
    return cfg.define_knob("tile", options, min(options, key=cost))


def pack(
    cfg: Config, layer: Recurrent, weights: np.ndarray | Sequence[np.ndarray]
) -> np.ndarray | list[np.ndarray]:
    """Each matrix as (group of units, hidden, gate, unit)."""
    width = choose(cfg, layer)[1] * cfg.hardware.lanes

    def packed(matrix: np.ndarray) -> np.ndarray:
        by_gate = pad_axis(matrix.reshape(layer.hidden, -1, layer.hidden), 2, width)
        return by_gate.reshape(*by_gate.shape[:2], -1, width).transpose(2, 0, 1, 3)

    return list(map(packed, weights)) if isinstance(weights, Sequence) else packed(weights)


def compute(cfg: Config, layer: Recurrent, *inputs: te.Tensor) -> Sequence[te.Tensor]:
    """The outputs of all steps, and the final states."""
    cpu, micro, (rows, units) = cfg.hardware, microkernel(cfg.hardware), choose(cfg, layer)
    lanes, gates, size = cpu.lanes, GATES[layer.cell], layer.hidden
    width, count = units * lanes, len(layer.outputs) - 1
    groups = ceil_div(size, width)
    cores = min(cpu.cores, groups)
    per_core = ceil_div(groups, cores)

    def write(code: Code, data: Ref, *rest: Ref) -> None:
        starts, weights, (out, *finals) = rest[:count], rest[count : -count - 1], rest[-count - 1 :]
        # A step reads one copy of the states and writes the other.
        states = [code.scratch([2, layer.batch, groups * width]) for _ in starts]
        with code.loop(layer.batch) as row, code.loop(groups * width) as unit:
            for state, start in zip(states, starts, strict=True):
                state[0, row, unit] = start[row, clamped(unit, size)]

        def tile(step: tirx.Var, group: tirx.Expr, first: Index, height: int) -> None:
            time, old = layer.steps - 1 - step if layer.backwards else step, step % 2
            sums = code.local(height, gates, width)
            shape = Tile(height, gates * units)

            def weight(term: Index, block: Index, lane: Index) -> tirx.Expr:
                gate, at = block // units, block % units * lanes + lane
                own = weights[0][group, term, clamped(gate, 2, layer.cell == "gru"), at]
                if layer.cell != "gru":
                    return own
                return tirx.Select(gate < 2, own, weights[1][group, term, 0, at])

            held = written.multiply(
                *(code, micro, shape, lanes, size),
                scalar=lambda pixel, term: states[0][old, first + pixel, term],
                vector=weight,
            )
            with written.each_sum(code, shape, lanes) as (pixel, block, lane):
                sums[pixel, block // units, block % units * lanes + lane] = held[pixel, block, lane]
            with code.loop(height) as pixel, code.loop(units) as vector, code.lanes(lanes) as lane:
                row, at = first + pixel, vector * lanes + lane
                unit = group * width + at
                real = clamped(unit, size, size % width > 0)
                if layer.cell == "gru":
                    sums[pixel, 2, at] = sums[pixel, 2, at] + weights[2][real]
                update(
                    layer.cell,
                    [Place(sums, pixel, gate, at) for gate in range(gates)],
                    [data[time, row, gate * size + real] for gate in range(gates)],
                    [state[old, row, unit] for state in states],
                    [Place(state, 1 - old, row, unit) for state in states],
                )
            with code.loop(height) as pixel, code.loop(tirx.min(size - group * width, width)) as at:
                row, unit = first + pixel, group * width + at
                out[time, row, unit] = states[0][1 - old, row, unit]

        work = typical(layer.flops // layer.steps) / 2 / lanes
        with code.loop(layer.steps) as step, written.spread(code, cores, work) as core:
            share = tirx.min(groups - core * per_core, per_core)
            with code.loop(share) as number:
                # Going back and forth starts each step on the weights that were read last.
                group = core * per_core + tirx.Select(step % 2 == 0, number, share - 1 - number)
                for first, height in code.pieces(layer.batch, rows):
                    tile(step, group, first, height)
        with code.loop(layer.batch) as row, code.loop(size) as unit:
            for state, final in zip(states, finals, strict=True):
                final[row, unit] = state[layer.steps % 2, row, unit]

    return coding.written("recurrent", write, inputs, [(x.shape, "float32") for x in layer.outputs])
