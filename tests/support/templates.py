"""One layer for each form in which a built-in implementation is offered."""

import functools

import tvm_ext
from support import quantized, sweep
from tvm_ext import workloads

SM_90, GFX90A = {"kind": "cuda", "arch": "sm_90"}, {"kind": "rocm", "mcpu": "gfx90a"}
# The libraries are only named, so none need be installed.
TARGETS = {
    "avx2": lambda: tvm_ext.target("avx2"),
    "cortex-a72": lambda: tvm_ext.target("cortex-a72"),
    "dnnl": lambda: tvm_ext.target("cortex-a72", libs=["dnnl"]),
    "desktop-gpu": lambda: tvm_ext.target("desktop-gpu"),
    "clblas": lambda: tvm_ext.target("mali", host="cortex-a72", libs=["clblas"]),
    "clblast": lambda: tvm_ext.target("mali", host="cortex-a72", libs=["clblast"]),
    "cuda": lambda: tvm_ext.target(SM_90, host="cortex-a72", precision="tf32"),
    "cublas": lambda: tvm_ext.target(SM_90, host="cortex-a72", libs=["cublas"]),
    "cudnn": lambda: tvm_ext.target(SM_90, host="cortex-a72", libs=["cudnn"]),
    "tf32": lambda: tvm_ext.target(SM_90, host="cortex-a72", libs=["cudnn"], tf32=True),
    "miopen": lambda: tvm_ext.target(GFX90A, host="cortex-a72", libs=["miopen"]),
}


@functools.cache
def forms(label, seeds=40):
    """By the implementation's name and layouts: it, and the first workload that it applies to."""
    target, found = TARGETS[label](), {}
    lanes = tvm_ext.targets.hardware(target).lanes
    for seed in range(seeds):
        on_cpu = target.kind.name == "llvm"
        for kind in [*sweep.CPU_KINDS, *sweep.SEQUENCES] if on_cpu else sweep.KINDS:
            workload = sweep.draw(kind, lanes, seed)
            if isinstance(workload, workloads.Chain) and label == "dnnl":
                continue
            for each, _ in sweep.variants(workload, target):
                if bool(each.library) == bool(target.attrs.get("libs")):
                    form = f"{each.name} {each.layout} {each.out_layout}"
                    found.setdefault(form, (each, workload))
    for kind in quantized.KINDS if label in ("avx2", "cortex-a72") else ():
        for each in quantized.implementations(workload := quantized.draw(kind, 0), target):
            found.setdefault(f"{each.name} {each.layout} {each.out_layout}", (each, workload))
    return found
