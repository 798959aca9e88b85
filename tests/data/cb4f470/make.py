"""Wrote the files beside it, under release cb4f470. They must never be made by a later one.

PYTHONPATH=RELEASE:tests python tests/data/cb4f470/make.py RELEASE
"""

import json
import runpy
import sys
from pathlib import Path

from support import templates

import tvm_ext
from tvm_ext import autotvm, workloads
from tvm_ext.records import record, store

here, release = Path(__file__).parent, Path(sys.argv[1])
assert Path(tvm_ext.__file__).is_relative_to(release)


def line(key, code_hash):
    """The times are made up."""
    return record.encode(record.Record(key, code_hash, 0, [], [0.001], 0, 0.1, 1.0)) + "\n"


def of(target, implementation, workload):
    key = store.key_of(record.machine(target), implementation, workload, "NCHW")
    return line(key, store.code_hash(implementation))


lines = [
    of(make(), *form)
    for label, make in templates.TARGETS.items()
    for form in templates.forms(label).values()
]
(here / "builtin.jsonl").write_text("".join(lines))
print(json.dumps(sorted({json.loads(each)["config"]["code_hash"] for each in lines})))

# A user's own: a CPU description, an implementation that uses our helpers, and a template.
(here / "my_cpu.toml").write_bytes((release / "tutorials" / "my_cpu.toml").read_bytes())
runpy.run_path(str(release / "tutorials" / "schedule_for_your_cpu.py"))
runpy.run_path(str(release / "tutorials" / "tune_a_template.py"))
target, conv = tvm_ext.target(here / "my_cpu.toml"), workloads.Conv2D((1, 8, 6, 6), 8, (3, 3))
mine = tvm_ext.registry.implementations(conv, target)[0]
task = autotvm.task.create("tutorial/matmul", (64,), target)
own = of(target, mine, conv) + line(task.key(record.machine(target)), task.code_hash)
(here / "own.jsonl").write_text(own)
