"""Attention with a streaming softmax, for any GPU.

A team of work-items takes a few queries. In each round its members score a key each, and then
weigh all the round's values, each for its own columns.
"""

import math
from collections.abc import Callable

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items, written
from tvm_ext.schedules.gpu.work_items import ZERO, ceil_div, covering
from tvm_ext.support import code as coding
from tvm_ext.support import scalar
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Attention

VERSION = 1

#: An element of the input that has this name, in the head at hand.
Read = Callable[[str, Index, Index], Expr]

_LOWEST = tirx.const(-math.inf, "float32")
_LARGEST_TEAM = 32
#: The sums of one query that an item may hold.
_MOST_SUMS = 256


def _sizes(gpu: Gpu, layer: Attention) -> list[int]:
    sizes = (size for size in written.team_sizes(gpu) if size <= _LARGEST_TEAM)
    return [size for size in sizes if layer.value_depth <= size * _MOST_SUMS]


def applies(gpu: Gpu, layer: Attention) -> bool:
    return not is_open((layer.depth, layer.value_depth)) and bool(_sizes(gpu, layer))


def compute(cfg: Config, layer: Attention, *inputs: te.Tensor) -> te.Tensor:
    gpu = work_items.gpu_of(cfg)
    sizes, lanes = _sizes(gpu, layer), work_items.vector_width(gpu, layer.value_depth)
    vectors = layer.value_depth // lanes
    size = cfg.define_knob("team", sizes, max(min(covering(vectors), sizes[-1]), sizes[0]))
    own = ceil_div(vectors, size)
    # Queries share the loads of keys and values, but only spare items can be given up.
    items = typical(layer.heads * layer.queries) * size
    spare = min(items // gpu.saturation, gpu.accumulators // own, 4)
    rows = cfg.define_knob("queries", [1, 2, 4], work_items.powers_of_two(spare)[-1])
    bands, names = ceil_div(layer.queries, rows), [each.name for each in layer.inputs]

    def write(code: Code, *refs: Ref) -> None:
        with written.teams(code, gpu, layer.heads * bands, size) as team:
            head, top = team.job // bands, team.job % bands * rows
            queries = [tirx.min(top + row, layer.queries - 1) for row in range(rows)]

            def read(name: str, row: Index, column: Index) -> Expr:
                return refs[names.index(name)][layer.view(name).at(head, row, column)]

            def column_of(vector: Expr) -> Expr:
                return tirx.min(vector * size + team.member, vectors - 1) * lanes

            sums, totals = written.zeros(code, rows, own, lanes), written.zeros(code, rows)
            largest, weights = code.shared([rows], scope="local"), team.memory(2, rows, size)
            for row in range(rows):
                largest[row] = _LOWEST
            with code.loop(ceil_div(layer.keys, size)) as turn:
                key = turn * size + team.member
                real = tirx.min(key, layer.keys - 1)
                scores = _scores(code, gpu, layer, queries, real, read)
                for row, query in enumerate(queries):
                    last = layer.keys - 1
                    last = (
                        last if layer.diagonal is None else tirx.min(query + layer.diagonal, last)
                    )
                    scores[row] = tirx.Select(key <= last, scores[row], _LOWEST)
                    weights[team.number, 0, row, team.member] = scores[row]
                team.barrier()
                for row in range(rows):
                    step = code.shared([2], scope="local")
                    step[0] = largest[row]
                    with code.loop(size) as other:
                        score = weights[team.number, 0, row, other]
                        largest[row] = tirx.Select(score > largest[row], score, largest[row])
                    # While every score so far is -inf, the weights are to be 0, not NaN.
                    step[1] = tirx.Select(largest[row] > _LOWEST, largest[row], ZERO)
                    step[0] = tirx.exp(step[0] - step[1])
                    weights[team.number, 1, row, team.member] = tirx.exp(scores[row] - step[1])
                    totals[row] = totals[row] * step[0]
                    with code.unrolled(own) as vector, code.lanes(lanes) as lane:
                        sums[row, vector, lane] = sums[row, vector, lane] * step[0]
                team.barrier()
                with code.loop(tirx.min(layer.keys - turn * size, size)) as other:
                    for row in range(rows):
                        weight = weights[team.number, 1, row, other]
                        totals[row] = totals[row] + weight
                        with code.unrolled(own) as vector, code.lanes(lanes) as lane:
                            value = read("value", turn * size + other, column_of(vector) + lane)
                            sums[row, vector, lane] = sums[row, vector, lane] + weight * value
            for row, query in enumerate(queries):
                zeroed = tirx.const(False, "bool")
                if layer.zeroed == "given":
                    zeroed = read("zeroed", query, 0)
                elif layer.zeroed:
                    is_empty = totals[row] <= ZERO
                    zeroed = (
                        is_empty if layer.zeroed == "empty" else scalar.negation(totals[row] > 0)
                    )
                with code.unrolled(own) as vector, code.unrolled(lanes) as lane:
                    mine = tirx.all(
                        top + row < layer.queries, vector * size + team.member < vectors
                    )
                    with code.when(tirx.all(team.real, mine)):
                        at = layer.view("out").at(head, query, column_of(vector) + lane)
                        refs[-1][at] = tirx.Select(
                            zeroed, ZERO, sums[row, vector, lane] / totals[row]
                        )

    return coding.written("attention", write, inputs, [([layer.view("out").size], "float32")])


def _scores(
    code: Code, gpu: Gpu, layer: Attention, queries: list[Expr], key: Expr, read: Read
) -> Ref:
    """Those of one key, scaled and masked."""
    lanes = work_items.vector_width(gpu, layer.depth)
    products, scores = written.zeros(code, len(queries), lanes), written.zeros(code, len(queries))
    with code.loop(layer.depth // lanes) as chunk:
        for row, query in enumerate(queries):
            with code.lanes(lanes) as lane:
                k = chunk * lanes + lane
                term = read("query", query, k) * read("key", key, k)
                products[row, lane] = products[row, lane] + term
    for row, query in enumerate(queries):
        score = work_items.tree([products[row, lane] for lane in range(lanes)]) * layer.scale
        if layer.mask == "add":
            score += read("mask", query, key)
        elif layer.mask:
            choices = (score, tirx.const(layer.fill, "float32"))[
                :: 1 if layer.mask == "keep" else -1
            ]
            score = tirx.Select(read("mask", query, key), *choices)
        scores[row] = score
    return scores
