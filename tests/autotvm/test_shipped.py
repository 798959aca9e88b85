"""The records that ship must be for the templates that ship, or every user would get a notice."""

import json

import pytest

import tvm_ext
from tvm_ext import registry, workloads
from tvm_ext.hardware import Cpu
from tvm_ext.records import log, store


@pytest.mark.parametrize("path", sorted(store.SHIPPED.glob("*.jsonl")), ids=lambda path: path.name)
def test_they_are_real_and_current(path):
    """If this fails after a change to a template, tune again, or delete those records."""
    records = log.read(path)
    (machine,) = map(json.loads, {record.key.machine for record in records})
    assert not machine["emulated"]
    if machine["kind"] == "cuda":
        target = tvm_ext.target({"kind": "cuda", "arch": "sm_90"}, libs=["cudnn"])
    else:
        target = tvm_ext.target(Cpu(**machine["hardware"]))
    samples = {(record.key.name, record.code_hash): record for record in records}
    for (name, code_hash), record in samples.items():
        workload = workloads.from_json(*json.loads(record.key.args))
        (found,) = (it for it in registry.implementations(workload, target) if it.name == name)
        assert store.code_hash(found) == code_hash, name
