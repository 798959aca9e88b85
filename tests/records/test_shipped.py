"""The records that ship must be for the templates that ship, or every user would get a notice."""

import json

import pytest

import tvm_ext
from tvm_ext import workloads
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import registry
from tvm_ext.records import log, record, store, versions
from tvm_ext.targets import gpu_targets


@pytest.mark.parametrize("path", sorted(store.SHIPPED.glob("*.jsonl")), ids=lambda path: path.name)
def test_they_are_real_and_current(path, monkeypatch):
    """If this fails after a change to a template, tune again, or delete those records."""
    records = log.read(path)
    (machine,) = map(json.loads, {each.key.machine for each in records})
    assert not machine["emulated"]
    if machine["kind"] == "cuda":
        monkeypatch.setattr(gpu_targets, "implied", lambda target: Gpu(**machine["hardware"]))
        target = tvm_ext.target({"kind": "cuda", "arch": "sm_90"}, libs=["cudnn"])
    else:
        target = tvm_ext.target(Cpu(**machine["hardware"]))
    for each in records:
        workload = workloads.from_json(*json.loads(each.key.args))
        offered = {it.name: it for it in registry.implementations(workload, target)}
        found, arrives = offered[each.key.name], json.loads(each.key.kwargs).get("arrives", "NCHW")
        assert store.key_of(record.machine(target), found, workload, arrives) == each.key
        assert versions.code_hash(found) == each.code_hash, each.key.name


@pytest.mark.parametrize(
    "path", sorted(store.SHIPPED.glob("zn*.jsonl")), ids=lambda path: path.name
)
def test_none_holds_back_a_default_that_it_never_timed(path):
    timed = {}
    for each in (records := log.read(path)):
        timed.setdefault(each.key.args, set()).add(each.key.name)
    target = tvm_ext.target(Cpu(**json.loads(records[0].key.machine)["hardware"]))
    for args, names in timed.items():
        workload = workloads.from_json(*json.loads(args))
        assert registry.implementations(workload, target)[0].name in names, workload
