"""Which record steers a compile, given records that are made by hand."""

import pytest
import tvm
from support import graphs, tuning
from support.tuning import made_up
from tvm import relax, te

import tvm_ext
from tvm_ext import api, autotvm
from tvm_ext.kernels import knobs, registry
from tvm_ext.records import log as logs
from tvm_ext.records import store
from tvm_ext.records.record import Rematch

HOST = tvm_ext.target("host")
DIRECT, WINOGRAD = "conv2d.direct", "conv2d.winograd_f2x3"
MOD = graphs.module(
    lambda x: graphs.conv(
        relax.op.nn.relu(graphs.conv(graphs.conv(x, 16, 16, 1), 16, 16)), 16, 8, 1
    ),
    x=(1, 16, 8, 8),
)
TASKS = autotvm.task.extract_from_program(MOD, layers="conv2d_1")
CONV, DEFAULT = TASKS[0].workload, TASKS[0].name
OTHER = WINOGRAD if DEFAULT == DIRECT else DIRECT


def chosen(records, target=HOST):
    with autotvm.apply_history_best(records):
        return next(each for each in api.schedule(MOD, target).layers if each.name == "conv2d_1")


def plain_conv(cfg, conv, data, weight):
    return tvm.topi.nn.conv2d_nchw(data, weight, conv.strides, conv.padding, conv.dilation)


def test_the_fastest_record_gives_the_implementation_and_its_knobs(log):
    space = autotvm.task.create(OTHER, [CONV]).config_space
    values = space.get((space.default + 1) % len(space))
    slower = [made_up(DEFAULT, CONV, 2e-3), made_up(OTHER, CONV, 3e-3)]
    failed = made_up(DEFAULT, CONV, 1e-9, error_no=5)
    logs.append(log, [*slower, failed, made_up(OTHER, CONV, 1e-3, knobs=values)])
    model = tvm_ext.compile(MOD, records=log)
    (layer,) = (each for each in model.layers if each.name == "conv2d_1")
    assert (layer.implementation, knobs.plain(layer._details.knobs)) == (OTHER, values)
    assert "record in log.jsonl" in model.explain()
    arrays = graphs.inputs_for(MOD)
    graphs.assert_close(model.run(*arrays), graphs.run_stock(MOD, arrays))


def test_records_steer_plain_tvm_compile(own_strategies):
    used = []

    def compute(cfg, conv, data, weight):
        used.append(cfg.define_knob("shape", [(1, 2), (3, 4)]))
        return plain_conv(cfg, conv, data, weight)

    tuning.plant("conv2d", "mine", compute, 1)
    with autotvm.apply_history_best([made_up("mine", CONV, 1e-6, knobs={"shape": [3, 4]})]):
        executable = tvm.compile(MOD, HOST)
    assert used == [(3, 4)]
    arrays = graphs.inputs_for(MOD)
    graphs.assert_close(graphs.run_executable(executable, arrays), graphs.run_stock(MOD, arrays))


def test_a_pin_beats_a_record():
    with tvm_ext.pin("conv2d_1", DEFAULT):
        layer = chosen([made_up(DEFAULT, CONV, 2e-3), made_up(OTHER, CONV, 1e-3)])
    assert layer.implementation == DEFAULT
    assert layer.reason.startswith("pinned; record")


def test_a_lucky_trial_loses_to_a_rematch():
    lucky = made_up(OTHER, CONV, 1e-6)
    default = made_up(DEFAULT, CONV, 2e-3, rematch=Rematch(DEFAULT, 2e-3, 1.0))
    unsure = made_up(OTHER, CONV, 1.99e-3, rematch=Rematch(DEFAULT, 2e-3, 1.03))
    assert chosen([lucky, default, unsure]).implementation == DEFAULT
    on_a_slow_day = made_up(OTHER, CONV, 4e-3, rematch=Rematch(DEFAULT, 8e-3, 0.5), timestamp=2.0)
    assert chosen([lucky, default, unsure, on_a_slow_day]).implementation == OTHER


def test_conversions_and_unfused_steps_are_charged(own_strategies):
    tuning.plant("conv2d", "mine", plain_conv, 1)
    default = made_up(DEFAULT, CONV, 1e-3)
    layer = chosen([default, made_up("mine", CONV, 0.999e-3)])
    assert layer.implementation == DEFAULT
    assert "with conversions" in layer.reason
    assert chosen([default, made_up("mine", CONV, 0.5e-3)]).implementation == "mine"


def test_an_override_yields_only_to_a_log_that_timed_it(own_strategies):
    def compute(cfg, conv, data, weight):
        sums = plain_conv(cfg, conv, data, weight)
        return te.compute(sums.shape, lambda *at: te.max(sums(*at), 0)) if conv.epilogue else sums

    tuning.plant("conv2d", "mine", compute, 20, fuses="relu")
    builtin = made_up(DIRECT, CONV, 1e-3)
    layer = chosen([builtin])
    assert layer.implementation == "mine"
    assert "never timed it" in layer.reason
    assert chosen([builtin, made_up("mine", CONV, 5e-3)]).implementation == DIRECT


@pytest.mark.parametrize(
    "other",
    [autotvm.emulated(HOST), tvm_ext.target("host", threads=99), tvm_ext.target("cortex-a53")],
    ids=["emulated", "threads", "cpu"],
)
def test_a_record_applies_only_where_it_was_measured(other):
    records = [made_up(WINOGRAD, CONV, 1e-6, other)]
    with pytest.warns(tvm_ext.Notice, match="No record in the given records is for"):
        assert "record" not in chosen(records).reason
    assert "record" in chosen(records, other).reason


def test_a_record_of_a_changed_template_is_skipped_with_a_notice():
    stale = made_up(OTHER, CONV, 1e-6, knobs={"gone": 1}, code_hash="0" * 16)
    with pytest.warns(tvm_ext.Notice, match=f"{OTHER} has changed"):
        assert chosen([stale]).implementation == DEFAULT


def test_a_rival_does_not_win_just_because_the_default_has_changed():
    records = [made_up(DEFAULT, CONV, 1e-6, code_hash="0" * 16), made_up(OTHER, CONV, 1.0)]
    with pytest.warns(tvm_ext.Notice, match=f"{DEFAULT} has changed"):
        assert chosen(records).implementation == DEFAULT


def test_shipped_records_apply_by_themselves_after_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SHIPPED", tmp_path)
    logs.append(tmp_path / "machine.jsonl", [made_up(OTHER, CONV, 1e-6)])
    assert chosen([]).implementation == DEFAULT
    monkeypatch.delenv("TVM_EXT_RECORDS")
    assert chosen([]).reason.startswith("record in tuning_logs/machine.jsonl")
    assert chosen([made_up(DEFAULT, CONV, 1.0)]).implementation == DEFAULT
    monkeypatch.setenv("TVM_EXT_RECORDS", "log.jsonl")
    with pytest.raises(tvm_ext.Error, match="TVM_EXT_RECORDS"):
        chosen([])


def test_extraction_gives_every_implementation_of_the_layers_asked_for():
    assert [task.name for task in TASKS] == [it.name for it in registry.implementations(CONV, HOST)]
    assert autotvm.task.extract_from_program(MOD, ops=["dense"]) == []
    tasks = autotvm.task.extract_from_program(MOD, layers=["conv2d_[02]"])
    assert {task.layers for task in tasks} == {("conv2d_0",), ("conv2d_2",)}
