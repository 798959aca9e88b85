"""Links the shared library, with no SDK: stubs stand for the system's C library."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.hardware.systems import System
from tvm_ext.native.build import SOURCES
from tvm_ext.standalone import symbols
from tvm_ext.standalone.tools import Tools

#: What holds the C library's functions, and what holds libm's.
_SONAMES = {
    System.LINUX: ("libc.so.6", "libm.so.6"),
    System.MUSL: ("libc.so", "libc.so"),
    System.ANDROID: ("libc.so", "libm.so"),
}
_ANDROID_PAGE = 16384


@dataclass(frozen=True)
class Link:
    """What goes into a library. `objects` lie in `folder`, and the results come there too."""

    name: str
    tools: Tools
    folder: Path
    objects: Sequence[str]
    exported: Sequence[str]
    undefined: Collection[str]
    stack_bytes: int

    def run(self, *arguments: str) -> None:
        self.tools.run([self.tools.linker, *arguments], self.folder)


def libraries(link: Link) -> list[str]:
    """Makes them, and gives their names: the static one, and then any shared one and its parts."""
    static = f"lib{link.name}.a"
    link.tools.run([link.tools.archiver, "rcsD", static, *link.objects], link.folder)
    if link.tools.system is System.BARE_METAL:
        return [static]
    others = {System.WINDOWS: _dll, System.MACOS: _dylib, System.WASM: _wasm}
    return [static, *others.get(link.tools.system, _elf)(link)]


def _elf(link: Link) -> list[str]:
    tools, output = link.tools, f"lib{link.name}.so"
    inputs = list(link.objects)
    if tools.arch == "armv7":
        helpers = (SOURCES / "armv7_helpers.c").read_text()
        inputs.append(tools.compile("helpers.c", helpers, link.folder))
    stubs: dict[str, list[str]] = {}
    for soname, names in zip(_SONAMES[tools.system], (symbols.MEMORY, symbols.LIBM), strict=True):
        stubs.setdefault(soname, []).extend(names)
    for soname, provided in stubs.items():
        stub = tools.compile("stub.c", "".join(f"void {x}() {{}}\n" for x in provided), link.folder)
        link.run("-shared", "-soname", soname, stub, "-o", f"{soname}.stub")
    flags = ["-shared", "-s", "--gc-sections", "--no-undefined", "--hash-style=both", "-Bsymbolic"]
    flags += ["-z", "noexecstack", "-z", "relro", "-z", "now", "-soname", output]
    if tools.system is System.ANDROID:
        flags += ["-z", f"max-page-size={_ANDROID_PAGE}", "-z", f"common-page-size={_ANDROID_PAGE}"]
    link.run(*flags, *inputs, "--as-needed", *(f"{x}.stub" for x in stubs), "-o", output)
    return [output]


def _dll(link: Link) -> list[str]:
    """The universal C runtime is part of Windows 10 and later."""
    imports = {"ucrtbase": [*symbols.MEMORY, *symbols.LIBM], "ntdll": ["__chkstk"]}
    for dll, names in imports.items():
        (link.folder / "stub.def").write_text("\n".join([f"LIBRARY {dll}.dll", "EXPORTS", *names]))
        link.run("/machine:x64", "/def:stub.def", f"/out:{dll}.stub.lib")
    marker = link.tools.compile("marker.c", "const int _fltused = 0;\n", link.folder)
    outputs = [f"{link.name}.dll", f"{link.name}.lib"]
    flags = ["/dll", "/noentry", "/nodefaultlib", "/machine:x64", "/brepro"]
    # MinGW has a name of its own for the function that probes a large frame.
    flags += ["/alternatename:___chkstk_ms=__chkstk"]
    flags += [f"/export:{each}" for each in link.exported]
    inputs = [*link.objects, marker, *(f"{dll}.stub.lib" for dll in imports)]
    link.run(*flags, *inputs, f"/out:{outputs[0]}", f"/implib:{outputs[1]}")
    return outputs


def _dylib(link: Link) -> list[str]:
    arch, output = link.tools.arch.replace("aarch64", "arm64"), f"lib{link.name}.dylib"
    names = ", ".join(["dyld_stub_binder", *(f"_{each}" for each in sorted(link.undefined))])
    (link.folder / "stub.tbd").write_text(
        f"--- !tapi-tbd\ntbd-version: 4\ntargets: [{arch}-macos]\n"
        "install-name: /usr/lib/libSystem.B.dylib\n"
        f"exports:\n  - targets: [{arch}-macos]\n    symbols: [{names}]\n...\n"
    )
    flags = ["-dylib", "-arch", arch, "-platform_version", "macos", "11.0", "11.0", "-dead_strip"]
    flags += ["-x", "-install_name", f"@rpath/{output}"]
    link.run(*flags, *link.objects, "stub.tbd", "-o", output)
    return [output]


def _wasm(link: Link) -> list[str]:
    """The functions of libm become imports, which the JavaScript module supplies."""
    output = f"{link.name}.wasm"
    (link.folder / "imports.txt").write_text("\n".join(symbols.LIBM))
    flags = ["--no-entry", "--strip-all", "--allow-undefined-file=imports.txt", "--stack-first"]
    flags += ["-z", f"stack-size={link.stack_bytes}", *(f"--export={x}" for x in link.exported)]
    link.run(*flags, *link.objects, "-o", output)
    return [output]
