"""Writes a standalone library's folder, from the model's builds."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tvm_ext import targets
from tvm_ext.codegen import call_list, objects, plan
from tvm_ext.frontends.port_scales import Scale
from tvm_ext.hardware.cpus import ALIGNMENT
from tvm_ext.hardware.systems import System
from tvm_ext.native.build import SOURCES
from tvm_ext.standalone import builds, linking, sources, symbols, x86
from tvm_ext.standalone.builds import Build
from tvm_ext.standalone.sources import Tensor
from tvm_ext.standalone.tools import Tools
from tvm_ext.support.sizes import typical

_FUNCTIONS = ("run", "run_parallel", "workspace_bytes", "input", "output", "error")
_SHAPED = ("plan", "run_shaped")
#: A frame's stated size leaves out its return address, the padding that aligns it, and the red
#: zone. This is for all five that can be live, and for a function of libm or `memcpy` below them.
_STACK_MARGIN = 1024
#: The first call of a function in another shared library saves the vector registers meanwhile.
_LAZY_BINDING = 4096


def write(
    folder: Path, name: str, made: Sequence[Build], tools: Tools, scales: Mapping[str, Scale]
) -> None:
    """`made` has the builds in the order in which the library tries them."""
    facts = _facts(name, made, tools, scales)
    with tempfile.TemporaryDirectory(prefix="tvm_ext-") as scratch:
        work = Path(scratch)
        parts, undefined = _kernel_files(made, tools, work)
        weights = [f"{name}_weights{number}" for number in range(len(made))]
        for symbol, build in zip(weights, made, strict=True):
            (work / symbol).write_bytes(build.listed.joined_weights().data)
        assembly = objects.embedding(weights, tools.system, hidden=True)
        parts.append(tools.compile(f"{name}_weights.s", assembly, work))

        # The header that users get states the stack of this very code, so it comes second.
        facts |= {"stack_bytes": 0, "undefined": []}
        (work / "interface.h").write_text(sources.render("net.h", facts))
        parts.append(tools.compile(f"{name}_calls.c", sources.render("calls.c", facts), work))
        own = {kernel.symbol for build in made for kernel in build.kernels.values()} | {*weights}
        undefined |= tools.undefined(parts[-1:], work)[parts[-1]] - own
        stack = _stack_bytes(made, tools, work / f"{name}_calls.su")

        exported = [f"{name}_{each}" for each in _FUNCTIONS + _SHAPED * bool(made[0].plan)]
        link = linking.Link(name, tools, work, parts, exported, undefined, stack)
        files = linking.libraries(link)
        for each in files:
            shutil.move(work / each, folder / each)
    needed = sorted(each for each in undefined if not each.startswith("_"))
    libm = {each: symbols.LIBM[each] for each in needed if each in symbols.LIBM}
    facts |= {"stack_bytes": stack, "undefined": needed, "libm": libm, "libraries": files}
    _write_sources(folder, name, tools.system, facts)


def _facts(
    name: str, made: Sequence[Build], tools: Tools, scales: Mapping[str, Scale]
) -> dict[str, object]:
    signature = made[0].scheduled.manifest.signature
    shapes = zip(signature.outputs, made[0].scheduled.output_shapes, strict=True)
    outputs = [replace(port, shape=typical(shape)) for port, shape in shapes]
    features = [build.scheduled.manifest.features for build in made]
    return {
        "name": name,
        "NAME": name.upper(),
        "system": tools.system,
        "arch": tools.arch,
        "triple": tools.triple,
        "cpus": [targets.cpu(build.scheduled.target).mcpu for build in made],
        "builds": made,
        "needs": list(map(x86.needs, features)) if tools.arch == "x86_64" else None,
        "inputs": [Tensor.of(port, scales) for port in signature.typical_inputs()],
        "outputs": [Tensor.of(port, scales) for port in outputs],
        "signature": signature,
        "plan_helpers": plan.HELPERS,
        "alignment": ALIGNMENT,
        "workspace_bytes": max(ALIGNMENT, *(build.listed.arena_bytes for build in made)),
        "thread_bytes": max(typical(build.share_bytes) for build in made),
    }


def _kernel_files(made: Sequence[Build], tools: Tools, work: Path) -> tuple[list[str], set[str]]:
    """The kernels' object files, and the symbols that they need."""
    files: dict[str, set[str]] = {}
    for build in made:
        owners = {f"{kernel.symbol}.o": name for name, kernel in build.kernels.items()}
        for file, owner in owners.items():
            (work / file).write_bytes(build.kernels[owner].code)
        needs = tools.undefined(list(owners), work) if owners else {}
        with builds.naming_layers(build.scheduled):
            for file, needed in needs.items():
                for each in sorted(x for x in needed if not symbols.is_allowed(x, tools.system)):
                    raise call_list.NeedsVmError(owners[file], f"calls the function {each}")
        files |= needs
    return list(files), set().union(*files.values())


def _stack_bytes(made: Sequence[Build], tools: Tools, usage: Path) -> int:
    """`usage` is the compiler's list of the frames in the library's own C."""
    own = sum(int(line.split("\t")[1]) for line in usage.read_text().splitlines())
    kernels = (kernel.stack_bytes for build in made for kernel in build.kernels.values())
    binding = 0 if tools.system in (System.BARE_METAL, System.WASM) else _LAZY_BINDING
    return call_list.padded(own + max(kernels, default=0) + _STACK_MARGIN + binding)


def _write_sources(folder: Path, name: str, system: System, facts: Mapping[str, object]) -> None:
    templates = {f"{name}.h": "net.h", "CMakeLists.txt": "CMakeLists.txt", "README.md": "README.md"}
    if system is System.BARE_METAL:
        templates["example.c"] = "firmware.c"
    elif system is System.WASM:
        templates |= {f"{name}.mjs": "net.mjs", f"{name}_example.mjs": "example.mjs"}
    else:
        templates["example.c"] = "example.c"
        (folder / "threads").mkdir()
        for each in ("pool.c", "pool.h"):
            shutil.copyfile(SOURCES / each, folder / "threads" / each)
    for file, template in templates.items():
        (folder / file).write_text(sources.render(template, facts))
