"""What the import does to a fresh process: versions, threads, and what it loads."""

import json
import os
import subprocess
import sys

import pytest

from tvm_ext.hardware import probe

THREADS = """
import json, os, sys
{before}
import tvm
earlier = set(sys.modules)
import tvm_ext
heavy = sorted({{"onnx", "tflite", "xgboost", "typer", "rich"}} & set(sys.modules) - earlier)
from tvm import relax
builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((4,), "float32"))
with builder.function("main", [x]):
    builder.emit_func_output(relax.op.nn.relu(x))
relax.VirtualMachine(tvm.compile(builder.get(), tvm_ext.target("host")), tvm.cpu())
masks = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
print(json.dumps([tvm.runtime.num_threads(), sorted(set().union(*masks)), heavy]))
"""


def python(code, **variables):
    env = {k: v for k, v in os.environ.items() if k not in ("TVM_NUM_THREADS", "OMP_NUM_THREADS")}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True)


def test_all_physical_cores_without_a_compiler_or_heavy_imports(monkeypatch):
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    result = python(THREADS.format(before=""), PATH="")
    assert json.loads(result.stdout) == [probe.thread_count(), probe.allowed_cpus(), []]


def test_tvm_num_threads_and_affinity_are_respected():
    last = probe.allowed_cpus()[-1]
    code = THREADS.format(before=f"os.sched_setaffinity(0, [{last}])")
    assert json.loads(python(code).stdout)[:2] == [1, [last]]
    assert json.loads(python(code, TVM_NUM_THREADS="3").stdout)[:2] == [3, [last]]


@pytest.mark.parametrize("package", ["apache-tvm", "apache-tvm-ffi"])
def test_an_unsupported_tvm_is_refused_before_it_loads(tmp_path, package):
    (info := tmp_path / f"{package.replace('-', '_')}-9.9.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 9.9\n")
    (tmp_path / "tvm.py").write_text("import os; os.abort()")
    result = python("import tvm_ext", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "but found 9.9" in result.stderr
    assert "pip install apache-tvm==" in result.stderr


@pytest.mark.parametrize(
    "first",
    [
        "from tvm import relax",
        "from tvm_ext import epilogue",
        "import tvm_ext.autotvm",
        "import tvm_ext.passes",
        "from tvm.relax.frontend.onnx import from_onnx",
    ],
)
def test_tvm_is_patched_whatever_imports_it(first):
    code = f"""
import sys, tvm_ext
assert "tvm" not in sys.modules
sys.modules["torch"] = None
{first}
print(hasattr(sys.modules["tvm"].relax.pipeline.PIPELINE_MAP["default"], "__wrapped__"))
print("tvm_ext.strategies.cpu" in sys.modules)
"""
    done = python(code)
    assert done.stdout.split() == ["True", "True"], done.stderr
