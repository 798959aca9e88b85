"""Counts AArch64 instructions for one inference under qemu, beside ONNX Runtime and ncnn.

A count is a proxy for time: it is repeatable, but it knows nothing of caches or pipelines. This
needs Debian (for an arm64 Python), `tools/system-packages`, and `pip install --no-deps pnnx`.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import tvm_ext
from tvm_ext import deploy, zoo
from tvm_ext.accuracy.bounds import TOLERANCE, relative_error
from tvm_ext.native.cache import cached
from tvm_ext.support.tables import aligned

HERE = Path(__file__).resolve().parent
RUNTIMES = ("tvm_ext", "onnxruntime", "ncnn")
#: For each CPU, its part number and its features beyond ARMv8.0's.
CPUS = {
    "cortex-a72": ("0xd08", ""),
    "cortex-a76": ("0xd0b", "atomics fphp asimdhp asimdrdm asimddp"),
}
# The peers read this file to learn what the CPU can do.
CPUINFO = """processor\t: {number}
Features\t: fp asimd evtstrm crc32 cpuid {features}
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: {part}
CPU revision\t: 3

"""


def _check_call(*command: object, cwd: Path | None = None) -> None:
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)


def guest_system() -> Path:
    """A root with Debian's arm64 Python, the peers' wheels and the counting plugin."""
    peers = ("numpy", "onnxruntime", "ncnn", "ai-edge-litert")
    wheels = [f"{name}=={metadata.version(name)}" for name in peers]
    plugin = HERE / "count_plugin.c"

    def fill(root: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            state = Path(scratch)
            for folder in ("lists/partial", "archives/partial"):
                (state / folder).mkdir(parents=True)
            (state / "status").touch()
            # With state of its own, apt leaves the system's packages alone.
            settings = {"APT::Architecture": "arm64", "APT::Architectures::": "arm64"}
            settings |= {"Dir::Cache": scratch, "Dir::State::lists": f"{state}/lists"}
            settings |= {"Dir::State::status": f"{state}/status", "Debug::NoLocking": "1"}
            apt = ["apt-get", *(f"-o{key}={value}" for key, value in settings.items())]
            _check_call(*apt, "update")
            packages = ("python3.11", "libstdc++6", "libgomp1")
            _check_call(*apt, "install", "-y", "-d", "--no-install-recommends", *packages)
            for package in state.glob("archives/*.deb"):
                _check_call("dpkg", "-x", package, root)
        platforms = (f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 35))
        pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:")
        _check_call(*pip, "--python-version=3.11", *platforms, "--target", root / "site", *wheels)
        _check_call("cc", "-O2", "-shared", "-fPIC", plugin, "-o", root / "count.so")

    return cached("arm-guest", [*wheels, plugin.read_bytes()], fill)


def _root_for(cpu: str, folder: Path) -> Path:
    """The guest's system, with the /proc/cpuinfo of `cpu`."""
    root, (part, features) = folder / cpu, CPUS[cpu]
    if not root.exists():
        (root / "proc").mkdir(parents=True)
        for entry in (each for each in guest_system().iterdir() if each.name != "proc"):
            (root / entry.name).symlink_to(entry)
        numbers = range(os.cpu_count() or 1)
        cores = (CPUINFO.format(number=each, features=features, part=part) for each in numbers)
        (root / "proc/cpuinfo").write_text("".join(cores))
    return root


def count(
    runtime: str,
    folder: Path,
    expected: np.ndarray,
    cpu: str = "cortex-a72",
    bound: float = TOLERANCE,
) -> int:
    """The instructions of one run, whose output must match `expected`."""
    root = _root_for(cpu, folder)
    qemu = ["qemu-aarch64", "-cpu", cpu, "-L", root, "-plugin", root / "count.so"]
    python = [
        root / "usr/bin/python3.11",
        HERE / "guest.py",
        runtime,
        expected.size,
        expected.dtype,
    ]
    threads = {f"{library}_NUM_THREADS": "1" for library in ("TVM", "OMP", "OPENBLAS")}
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(root / "site"), **threads}
    env["ORT_DISABLE_TELEMETRY"] = "1"
    command = list(map(str, [*qemu, *python]))
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{runtime} failed:\n{done.stderr}")
    error = relative_error([np.load(folder / f"{runtime}.npy")], [expected])
    if error > bound:
        sys.exit(f"{runtime} is wrong by {error:.1e}")
    return int(done.stdout.split()[-1])


def measure(name: str, runtimes: list[str]) -> list[int]:
    """One count for each runtime."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onnx.save(zoo.build(name), folder / "model.onnx")
        model = tvm_ext.compile(name, tvm_ext.target("cortex-a72", threads=1))
        deploy.export(model, folder / "export")
        if "ncnn" in runtimes:
            converter = Path(importlib.util.find_spec("pnnx").origin).with_name("pnnx")
            _check_call(converter, "model.onnx", "fp16=0", cwd=folder)
        x = np.random.default_rng(0).random(model.signature.inputs[0].shape, "float32")
        np.save(folder / "x.npy", x)
        (expected,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": x})
        return [count(runtime, folder, expected) for runtime in runtimes]


def main() -> None:
    """Print millions of instructions, and ours as a multiple of each peer's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenetv2", "espcn"])
    parser.add_argument("--against", nargs="*", choices=RUNTIMES[1:], default=RUNTIMES[1:])
    args = parser.parse_args()
    runtimes = ["tvm_ext", *args.against]
    rows = [("millions", *runtimes, *(f"ours / {peer}" for peer in args.against))]
    for name in args.models:
        ours, *peers = counts = measure(name, runtimes)
        ratios = (f"{ours / peer:.2f}" for peer in peers)
        rows.append((name, *(f"{each / 1e6:.1f}" for each in counts), *ratios))
        print(*rows[-1], file=sys.stderr, flush=True)
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
