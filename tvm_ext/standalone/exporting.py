"""Checks what a user asks of a standalone library, and has it built."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm.target import Target

from tvm_ext import api, targets
from tvm_ext.frontends import port_scales
from tvm_ext.hardware.cpus import PRESETS
from tvm_ext.hardware.systems import System
from tvm_ext.runtime import saved
from tvm_ext.runtime.model import Model
from tvm_ext.standalone import builds, library
from tvm_ext.standalone.tools import Tools, tools_for
from tvm_ext.support import progress
from tvm_ext.support.errors import Error
from tvm_ext.targets.choosing import for_cpu

_KEYWORDS = """auto bool break case char const continue default do double else enum extern false
float for goto if inline int long register restrict return short signed sizeof static struct switch
true typedef union unsigned void volatile while"""
#: As NAME.h or libNAME.so, these would hide a file that the example or the library needs.
_SYSTEM_FILES = """assert c ctype errno features inttypes limits m math pool pthread sched signal
stdarg stdbool stddef stdint stdio stdlib string strings time unistd"""


@dataclass(frozen=True)
class Plan:
    name: str
    #: In the order in which the library tries their builds.
    targets: list[Target]
    tools: Tools

    def write(self, mod: tvm.IRModule, folder: Path) -> None:
        made = [builds.build(mod, target, self.name) for target in self.targets]
        progress.report("Linking")
        library.write(folder, self.name, made, self.tools, port_scales.of(mod))


def plan(
    model: object, name: str, spec: targets.TargetSpec, small: bool, with_avx512: bool
) -> Plan:
    """Fails before any long work, if the request cannot be met."""
    _check_name(name)
    if isinstance(model, Model) or (isinstance(model, str | Path) and saved.is_library(model)):
        raise Error(
            "The model is already compiled, with TVM's runtime.",
            "Give the model that it was made from.",
        )
    target = api.supported_target(spec)
    tools = tools_for(target)
    if small or tools.system is System.BARE_METAL:
        target = targets.target(target, winograd=False)
    if not targets.is_gpu(target):
        target = Target({**target.export(), "mtriple": tools.triple})
    return Plan(name, _with_avx512(target, tools.triple) if with_avx512 else [target], tools)


def _check_name(name: object) -> None:
    remedy = "Give up to 64 letters, digits and underscores, not starting with a digit, as in net."
    is_word = isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name)
    if not is_word or name in _KEYWORDS.split():
        raise Error(f"The name {str(name)[:80]!r} is not a C identifier.", remedy)
    if str(name).lower() in _SYSTEM_FILES.split():
        raise Error(f"The name {name!r} is that of a system header or library.", "Choose another.")


def _with_avx512(target: Target, triple: str) -> list[Target]:
    """Builds for any CPU with AVX-512 and any with AVX2, and `target` if it is older still."""
    if targets.is_gpu(target) or (cpu := targets.cpu(target)).arch != "x86_64":
        raise Error(
            "An AVX-512 build cannot be added for this target.",
            'Choose an x86-64 CPU, such as "avx2" or "windows-x86-64".',
        )
    cpus = (replace(PRESETS[name], cores=cpu.cores) for name in ("avx512", "avx2"))
    winograd = targets.allows_winograd(target)
    wide = [targets.target(for_cpu(each, triple), winograd=winograd) for each in cpus]
    return wide if "avx2" in targets.required_features(target) else [*wide, target]
