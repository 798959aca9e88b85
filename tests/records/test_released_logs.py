"""What release cb4f470 wrote still applies. tests/data/cb4f470/make.py says how it was made."""

import dataclasses
import json
import runpy
from pathlib import Path

import pytest
from support import templates

import tvm_ext
from tvm_ext import autotvm, workloads
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import registry
from tvm_ext.records import keys, log, record, store, versions
from tvm_ext.records.fingerprint import fingerprint

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data" / "cb4f470"


def applies(logged, target, implementation, workload):
    key = store.key_of(record.machine(target), implementation, workload, "NCHW")
    return bool(store.Store(logged, "the log").current(key, versions.code_hash(implementation)))


@pytest.mark.parametrize(
    "label", [each for each in templates.TARGETS if each not in ("cuda", "cublas")]
)
def test_the_records_of_every_builtin_implementation(label):
    logged, forms = log.read(DATA / "builtin.jsonl"), templates.forms(label)
    target, names = templates.TARGETS[label](), {each.key.name for each in logged}
    old = [form for form in forms.values() if form[0].name in names]
    assert len(old) >= 2
    assert [form[0].name for form in old if not applies(logged, target, *form)] == []


@pytest.mark.usefixtures("own_strategies")
def test_the_records_of_a_users_own_cpu_schedule_and_template(monkeypatch):
    monkeypatch.setattr(autotvm.templates, "registered", {})
    for name in ("schedule_for_your_cpu.py", "tune_a_template.py"):
        runpy.run_path(str(ROOT / "tutorials" / name))
    logged, target = log.read(DATA / "own.jsonl"), tvm_ext.target(DATA / "my_cpu.toml")
    conv = workloads.Conv2D((1, 8, 6, 6), 8, (3, 3))
    mine = registry.implementations(conv, target)[0]
    assert mine.name == "conv2d.my_cpu" and applies(logged, target, mine, conv)
    task = autotvm.task.create("tutorial/matmul", (64,), target)
    assert store.Store(logged, "the log").current(task.key(record.machine(target)), task.code_hash)


def test_our_public_helpers_add_to_a_fingerprint_what_they_did():
    uses = runpy.run_path(str(DATA / "uses_of_helpers.py"))["USES"]
    found = {each.__name__: fingerprint(each) for each in uses}
    assert found == json.loads((DATA / "fingerprints.json").read_text())


def test_a_new_field_with_a_default_changes_no_key():
    cpu = tvm_ext.targets.hardware(tvm_ext.target("avx2"))
    later = dataclasses.make_dataclass("Later", [("dots", bool, False)], bases=(Cpu,), frozen=True)
    fields = dataclasses.asdict(cpu)
    assert keys.brief(later(**fields)) == keys.brief(cpu) != keys.brief(later(**fields, dots=True))


def test_a_log_is_written_with_every_field():
    lines = (DATA / "builtin.jsonl").read_text().splitlines()
    for line, each in zip(lines, log.read(DATA / "builtin.jsonl"), strict=True):
        assert json.loads(record.encode(each))["input"] == json.loads(line)["input"]


def test_a_version_that_has_risen_makes_records_stale(monkeypatch):
    from tvm_ext.schedules.cpu import relu

    implementation, workload = templates.forms("avx2")["relu.vector any any"]
    monkeypatch.setattr(relu, "VERSION", 2)
    monkeypatch.setattr(versions, "code_hash", versions.code_hash.__wrapped__)
    with pytest.warns(tvm_ext.Notice, match="relu.vector has changed"):
        assert not applies(
            log.read(DATA / "builtin.jsonl"), tvm_ext.target("avx2"), implementation, workload
        )
