"""The compiler, the linker and the archiver for a target. For Linux, GNU's can stand in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm.target import Target, codegen

from tvm_ext import targets
from tvm_ext.hardware.systems import System, system_of, triple_of, with_vendor
from tvm_ext.native import toolchain
from tvm_ext.support.errors import Error, MissingToolError

_ARCHITECTURES = {
    System.LINUX: ("x86_64", "aarch64", "armv7"),
    System.MUSL: ("x86_64", "aarch64", "armv7"),
    System.ANDROID: ("x86_64", "aarch64", "armv7"),
    System.WINDOWS: ("x86_64",),
    System.MACOS: ("x86_64", "aarch64"),
    System.WASM: ("wasm32",),
    System.BARE_METAL: ("thumbv7em",),
}
_LINKERS = {System.WINDOWS: "lld-link", System.MACOS: "ld64.lld", System.WASM: "wasm-ld"}
_GNU_NAMES = {"clang": "gcc", "ld.lld": "ld", "llvm-ar": "ar", "llvm-nm": "nm"}
#: Each keeps the code from needing a variable or a library: a table, a canary, an unwinder.
_FLAGS = ("-O1", "-ffreestanding", "-fno-jump-tables", "-fno-stack-protector", "-fstack-usage")


@dataclass(frozen=True)
class Tools:
    triple: str
    arch: str
    system: System
    compiler: Sequence[str]
    #: Bare metal has none: there is only a static library.
    linker: str
    archiver: str
    lister: str

    def run(self, command: Sequence[str], folder: Path) -> str:
        return toolchain.run(command, folder, "LLVM 14 or GCC 9")

    def compile(self, source: str, text: str, folder: Path) -> str:
        """The name of the object file for `text`, which is C or assembly as `source` ends."""
        (folder / source).write_text(text)
        output = f"{Path(source).stem}.o"
        self.run([*self.compiler, *_FLAGS, "-w", "-c", source, "-o", output], folder)
        return output

    def undefined(self, objects: Sequence[str], folder: Path) -> dict[str, set[str]]:
        """For each object file, the symbols that it leaves undefined, by their names in C."""
        found: dict[str, set[str]] = {name: set() for name in objects}
        for line in self.run([self.lister, "-u", "-A", *objects], folder).splitlines():
            name, symbol = line.partition(":")[0], line.split()[-1]
            found[name].add(symbol.removeprefix("_") if self.system is System.MACOS else symbol)
        return found


def tools_for(target: Target) -> Tools:
    """Fails at once if the target's system cannot be served, or a program is missing."""
    triple = with_vendor(
        triple_of(targets.as_json(target)) or str(codegen.llvm_get_system_triple())
    )
    arch, system = targets.host_arch(target), system_of(triple)
    if arch not in _ARCHITECTURES.get(system, ()):
        served = "; ".join(f"{each} on {', '.join(on)}" for each, on in _ARCHITECTURES.items())
        raise Error(f"There is no standalone library for {triple}.", f"There is for: {served}.")

    def program(name: str, role: str) -> str:
        stand_in = toolchain.gnu(_GNU_NAMES[name], arch) if system is System.LINUX else None
        if found := toolchain.llvm(name) or stand_in:
            return found
        raise MissingToolError(
            f"A standalone library for {system} needs the {role} {name}, which was not found.",
            "Run: sudo apt-get install clang lld llvm",
        )

    linked = system is not System.BARE_METAL
    linker = program(_LINKERS.get(system, "ld.lld"), "linker") if linked else ""
    compiler = [program("clang", "compiler")]
    if toolchain.llvm("clang"):
        compiler.append(f"--target={triple}")
        if arch in ("armv7", "thumbv7em") and "mcpu" in target.attrs:
            compiler.append(f"-mcpu={target.attrs['mcpu']}")
    # x86's own code stays at the baseline, since it has to run where the kernels cannot.
    if system is System.WASM:
        compiler.append("-mbulk-memory")
    elif system not in (System.WINDOWS, System.BARE_METAL):
        compiler.append("-fPIC")
    if arch in ("armv7", "thumbv7em"):
        compiler += ["-fno-unwind-tables", "-fno-asynchronous-unwind-tables"]
    archiver, lister = program("llvm-ar", "archiver"), program("llvm-nm", "symbol lister")
    return Tools(triple, arch, system, compiler, linker, archiver, lister)
