"""Records choose for the whole graph, with the conversions that it really gets."""

import contextlib
import functools
import itertools
import random

import pytest
import tvm
from support import graphs, tuning
from support.graphs import conv, emit
from support.tuning import made_up
from tvm import relax, te

import tvm_ext
from tvm_ext import api, autotvm
from tvm_ext.passes.surroundings import pass_seconds
from tvm_ext.workloads import Resize

HOST, SHAPE = tvm_ext.target("host"), (1, 16, 8, 8)
PASS = pass_seconds(SHAPE, HOST)
PLAIN, BLOCKED = "conv2d.plain", "conv2d.direct"


def plain_conv(cfg, layer, data, weight, *residual):
    sums = tvm.topi.nn.conv2d_nchw(data, weight, layer.strides, layer.padding, layer.dilation)
    return te.compute(sums.shape, lambda *at: sums(*at) + residual[0](*at)) if residual else sums


def branching(x):
    """Each dilation makes a workload of its own."""
    step = [
        functools.partial(conv, inputs=16, outputs=16, dilation=n, padding=n) for n in (2, 3, 4, 5)
    ]
    stem = emit(step[0](x))
    return step[3](relax.op.maximum(step[2](step[1](stem)) + stem, graphs.const(*SHAPE)))


MOD = graphs.module(branching, x=SHAPE)


@pytest.fixture
def library(own_strategies):
    """Like a library's route, it is the default and wants plain tensors."""
    tuning.plant("conv2d", PLAIN, plain_conv, 18, fuses="residual")


def convolutions(plan):
    return {each.name: each for each in plan.layers if each.name.startswith("conv2d")}


def recorded(seconds):
    layers = convolutions(api.schedule(MOD, HOST))
    return [made_up(it, layers[name].workload, each) for (name, it), each in seconds.items()]


def test_a_run_of_layers_leaves_its_layout_together(library):
    names = convolutions(api.schedule(MOD, HOST))
    seconds = {(name, PLAIN): 10 * PASS for name in names}
    seconds |= {(name, BLOCKED): 9 * PASS for name in names}
    model = tvm_ext.compile(MOD, records=recorded(seconds))
    assert {each.implementation for each in convolutions(model).values()} == {BLOCKED}
    arrays = graphs.inputs_for(MOD)
    graphs.assert_close(model.run(*arrays), graphs.run_stock(MOD, arrays))


def test_no_pinned_choice_is_cheaper(library):
    def outline(plan):
        chosen = [(name, each.implementation) for name, each in convolutions(plan).items()]
        return chosen, sum(each.name.count("to_NCHW") for each in plan.layers)

    names, outlines = list(convolutions(api.schedule(MOD, HOST))), []
    for choices in itertools.product((PLAIN, BLOCKED), repeat=len(names)):
        with contextlib.ExitStack() as stack:
            for pair in zip(names, choices, strict=True):
                stack.enter_context(tvm_ext.pin(*pair))
            outlines.append(outline(api.schedule(MOD, HOST)))
    winners = set()
    for rng in map(random.Random, range(8)):
        pairs = itertools.product(names, (PLAIN, BLOCKED))
        seconds = {pair: rng.uniform(1, 6) * PASS for pair in pairs}
        costs = [sum(map(seconds.get, chosen)) + passes * PASS for chosen, passes in outlines]
        with autotvm.apply_history_best(recorded(seconds)):
            winner = outlines.index(outline(api.schedule(MOD, HOST)))
        assert costs[winner] == pytest.approx(min(costs))
        winners.add(winner)
    assert len(winners) > 2


def test_a_record_counts_after_the_layout_before_it_has_changed(own_strategies):
    def doubled(cfg, resize, data):
        return te.compute(resize.out_shape, lambda n, c, y, x: data[n, c, y // 2, x // 2])

    def body(x):
        return relax.op.image.resize2d(conv(x, 16, 16), (16, 16), method="nearest_neighbor")

    def layer():
        layers = api.schedule(graphs.module(body, x=SHAPE), HOST).layers
        return next(each for each in layers if isinstance(each.workload, Resize))

    own = layer()
    tuning.plant("resize", "resize.plain", doubled, 1)
    records = [
        made_up(own.implementation, own.workload, 1e-4, knobs={"for_plain_inputs": 1}),
        made_up("resize.plain", own.workload, 1e-3),
    ]
    with autotvm.apply_history_best(records):
        assert layer().implementation == own.implementation
        assert layer()._details.layouts == ("NCHWc", "NCHWc")
