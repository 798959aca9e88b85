"""A library for each target gives the reference's answers, and needs only what it may."""

import os
import re
import shutil

import numpy as np
import pytest
from support import onnx_models, standalone
from support.standalone import (
    FEED,
    QEMU_ARM,
    STRICT_C,
    check,
    expected,
    folder_for,
    llvm,
    macro,
    run,
)

from tvm_ext import deploy
from tvm_ext.boards.emulator import qemu_command
from tvm_ext.hardware import probe

TARGETS = [
    *("avx2", "raspberry-pi-4", "raspberry-pi-2", "cortex-a9", "android-arm64", "android-armv7"),
    *("windows-x86-64", "macos-arm64", "wasm", "cortex-m4"),
]
FUNCTIONS = {
    f"net_{each}" for each in ("run", "run_parallel", "workspace_bytes", "input", "output", "error")
}
ON_X86 = pytest.mark.skipif(probe.host_arch() != "x86_64", reason="needs x86-64 system libraries")


def symbols(path, *flags):
    """Each one's name, and nm's letter for its kind."""
    lines = (line.split() for line in llvm("llvm-nm", *flags, path).splitlines())
    return {line[-1]: line[-2] for line in lines if len(line) > 1}


@pytest.mark.parametrize("target", TARGETS)
def test_the_static_library_has_no_variable_and_needs_next_to_nothing(target):
    archive = folder_for(target) / "libnet.a"
    defined = symbols(archive, "--defined-only", "--extern-only")
    needed = symbols(archive, "--undefined-only").keys() - defined.keys()
    prefix = "_" if target == "macos-arm64" else ""
    helpers = r"__aeabi_[a-z2]+[48]?|__chkstk|_fltused|__(stack_pointer|\w+_base|\w+_table)|bzero"
    for name in needed:
        assert re.fullmatch(rf"{prefix}(memcpy|memset|floorf|nearbyintf|{helpers})", name)
    # Windows merges equal constants, under names that spell them.
    assert all(re.match(rf"{prefix}net_|__(real|[xy]mm)@|\?\?_C@", name) for name in defined)
    sections = re.findall(r"^ *\d+ (\S+) +0*[1-9a-f]", llvm("llvm-objdump", "-h", archive), re.M)
    assert sections and not [x for x in sections if re.match(r"(\.|__)(t?data|t?bss|init_)", x)]


@pytest.mark.parametrize(
    ("target", "compiler", "emulator"),
    [
        ("host", "gcc", ()),
        ("raspberry-pi-4", "aarch64-linux-gnu-gcc", "cortex-a72"),
        ("android-arm64", "aarch64-linux-gnu-gcc", "cortex-a53"),
        ("raspberry-pi-2", "arm-linux-gnueabihf-gcc", (*QEMU_ARM, "cortex-a7")),
        ("cortex-a9", "arm-linux-gnueabihf-gcc", (*QEMU_ARM, "cortex-a9")),
        pytest.param(
            "raspberry-pi-zero-2",
            "arm-linux-gnueabihf-gcc",
            (*QEMU_ARM, "max"),
            marks=pytest.mark.full,
        ),
    ],
)
def test_it_stays_within_its_buffers_and_its_stack(target, compiler, emulator, tmp_path):
    folder = folder_for(target)
    emulator = qemu_command(emulator) if isinstance(emulator, str) else emulator
    program = standalone.guarded(folder, tmp_path, compiler)
    stated = int(macro(folder, "STACK_BYTES"))
    for arguments in (("1", "back"), ("1", "front"), ("3", "back"), ("40", "back")):
        used = int(check(lambda _, more=arguments: [*emulator, program, *more], tmp_path))
        assert used <= stated <= used + 8192


@pytest.mark.parametrize(
    ("target", "compiler", "emulator"),
    [("host", "gcc", ()), ("cortex-a9", "arm-linux-gnueabihf-gcc", (*QEMU_ARM, "cortex-a9"))],
)
def test_the_example_with_the_shared_library_and_threads(target, compiler, emulator, tmp_path):
    folder = folder_for(target)
    sources = [folder / "example.c", folder / "threads/pool.c", folder / "libnet.so"]
    flags = [*STRICT_C, "-DTHREADS=3", "-pthread", f"-Wl,-rpath,{folder}"]
    run(compiler, *flags, *sources, "-o", tmp_path / "example")
    text = check(lambda files: [*emulator, "./example", *files], tmp_path)
    assert "input image: float32 [1, 16, 14, 13], 11648 bytes" in text
    needed = re.findall(r"NEEDED.*\[(.*)\]", llvm("llvm-readelf", "-d", folder / "libnet.so"))
    assert set(needed) <= {"libc.so.6", "libm.so.6"}
    assert symbols(folder / "libnet.so", "-D", "--defined-only").keys() == FUNCTIONS


@pytest.mark.parametrize(
    ("target", "machine"), [("android-arm64", "AArch64"), ("android-armv7", "ARM")]
)
def test_androids_shared_library_is_what_its_loader_takes(target, machine):
    library = folder_for(target) / "libnet.so"
    text = llvm("llvm-readelf", "-h", "-l", "-d", "-W", library)
    assert re.search(rf"Machine: +{machine}\n", text) and "[libnet.so]" in text
    assert set(re.findall(r"NEEDED.*\[(.*)\]", text)) <= {"libc.so", "libm.so"}
    assert set(re.findall(r"LOAD .* (0x\w+)\n", text)) == {"0x4000"}
    assert "TEXTREL" not in text and "VERNEED" not in text
    assert symbols(library, "-D", "--defined-only").keys() == FUNCTIONS
    assert not [name for name in symbols(library, "-D", "-u") if name.startswith("_")]
    if machine == "ARM":
        assert re.search(r"Flags: +0x5000200", text)  # Floats are passed in the core's registers.
    else:
        assert not re.search(r"\b[xw]18\b", llvm("llvm-objdump", "-d", library))  # The system's.


def test_armv7s_main_loop_multiplies_by_lane_and_does_not_spill(tmp_path):
    model = onnx_models.single("Conv", (1, 64, 28, 28), onnx_models.normal(64, 64, 1, 1))
    deploy.export_standalone(model, tmp_path / "net", target="raspberry-pi-2")
    text = llvm("llvm-objdump", "-d", tmp_path / "net/libnet.a")
    loop = max(re.findall(r"\tvmla\.f32.*?\tb(?:ne|lo)\t", text, re.S), key=len)
    assert len(re.findall(r"vmla\.f32\tq\d+, q\d+, d\d+\[", loop)) >= 0.6 * loop.count("\n")
    assert "sp" not in loop


def test_androids_32_bit_code(tmp_path):
    folder, flags = folder_for("android-armv7"), ["--target=armv7a-linux-androideabi21", "-marm"]
    program = standalone.bare(folder, tmp_path, [*FEED.values(), *expected()], *flags, "-fno-pic")
    check(lambda _: [*QEMU_ARM, "cortex-a9", program], tmp_path)
    assert np.fromfile(tmp_path / "stack", "uint32")[0] <= int(macro(folder, "STACK_BYTES"))


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m7"])
def test_bare_metal(cpu, tmp_path):
    folder = folder_for(cpu)
    program = standalone.firmware(cpu, folder, tmp_path, [*FEED.values(), *expected()])
    check(lambda _: program, tmp_path)
    used = np.fromfile(tmp_path / "stack", "uint32")[0]
    assert used <= int(macro(folder, "STACK_BYTES")) <= used + 2048


def test_webassembly_under_node(tmp_path):
    folder = folder_for("wasm")
    text = check(lambda files: ["node", folder / "net_example.mjs", *files], tmp_path)
    assert "output picked: float32 [1, 4], 16 bytes" in text
    assert "f32x4.mul" in llvm("llvm-objdump", "-d", folder / "libnet.a")


def test_javascript_reports_misuse():
    program = """
import { load } from "./net.mjs";
const model = await load("net.wasm");
const image = new Float32Array(model.inputs[0].bytes / 4), wide = new BigInt64Array(2);
for (const arrays of [[image], [image, new Int32Array(4), wide], [image.subarray(1), 0, 0],
                      [image, BigInt64Array.of(0n, 0n, 7n, 0n), wide]]) {
  try { model.run(...arrays); } catch (error) { console.log(String(error)); }
}
"""
    assert run(
        "node", "--input-type=module", "-e", program, cwd=folder_for("wasm")
    ).splitlines() == [
        "TypeError: The model takes 3 inputs, not 1.",
        "TypeError: The input picks must be a BigInt64Array of 4.",
        "TypeError: The input image must be a Float32Array of 2912.",
        "RangeError: The inputs lead to an index out of range, or to an integer division by zero.",
    ]


def test_windows_gets_a_dll_and_its_import_library():
    folder = folder_for("windows-x86-64")
    text = llvm("llvm-readobj", "--file-headers", "--coff-imports", folder / "net.dll")
    assert "IMAGE_FILE_MACHINE_AMD64" in text and "IMAGE_FILE_DLL" in text
    assert set(re.findall(r"Name: (.*\.dll)\n", text)) <= {"ucrtbase.dll", "ntdll.dll"}
    exports = llvm("llvm-readobj", "--coff-exports", folder / "net.dll")
    assert set(re.findall(r"Name: (\w+)", exports)) == FUNCTIONS
    assert symbols(folder / "net.lib").keys() >= FUNCTIONS


@ON_X86
@pytest.mark.full
@pytest.mark.parametrize("library", ["net.lib", "libnet.a"])
def test_windows_under_wine(library, tmp_path, tmp_path_factory):
    folder = folder_for("windows-x86-64")
    shutil.copy(folder / "net.dll", tmp_path)
    sources = [folder / "example.c", folder / "threads/pool.c", folder / library]
    flags = ["-DTHREADS=2", "-static", "-pthread", "-o", tmp_path / "example.exe"]
    run("x86_64-w64-mingw32-gcc", *sources, *flags)
    prefix = tmp_path_factory.getbasetemp() / "wine"
    wine = ["env", f"WINEPREFIX={prefix}", "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml="]
    try:
        check(lambda files: [*wine, "wine", "example.exe", *files], tmp_path)
    finally:
        run(*wine, "wineserver", "--wait")


def test_macos_gets_a_signed_dylib():
    folder = folder_for("macos-arm64")
    text = llvm("llvm-objdump", "--macho", "--private-headers", folder / "libnet.dylib")
    assert re.search(r"ARM64 +ALL +0x00 +DYLIB", text) and "LC_CODE_SIGNATURE" in text
    assert set(re.findall(r"name (\S+\.dylib)", text)) == {
        "@rpath/libnet.dylib",
        "/usr/lib/libSystem.B.dylib",
    }
    exported = symbols(folder / "libnet.dylib", "--defined-only", "--extern-only")
    assert exported.keys() == {f"_{name}" for name in FUNCTIONS}
    assert "__.SYMDEF" in (folder / "libnet.a").read_bytes()[:100].decode("latin-1")


@ON_X86
def test_x86_picks_a_build_that_the_cpu_can_run_or_says_so(tmp_path):
    folder = folder_for("avx2", with_avx512=True)
    assert "%zmm" in llvm("llvm-objdump", "-d", folder / "libnet.so")
    run("gcc", folder / "example.c", folder / "libnet.a", "-lm", "-o", tmp_path / "example")
    check(lambda files: ["qemu-x86_64", "-cpu", "Haswell", "./example", *files], tmp_path)
    files = [*(f"in{at}" for at in range(3)), *[os.devnull] * 3]
    for cpu in ("Nehalem", "IvyBridge", "Haswell,-fma", "Haswell,-xsave"):
        text = run("qemu-x86_64", "-cpu", cpu, "./example", *files, status=1, cwd=tmp_path)
        assert "This CPU lacks instructions" in text


@ON_X86
def test_this_cpu_runs_the_widest_build_that_it_can(tmp_path):
    """Each build's weights are spoilt in turn, so the answers tell which one ran."""
    folder = folder_for("avx2", with_avx512=True)
    run("gcc", folder / "example.c", folder / "libnet.a", "-lm", "-o", tmp_path / "example")
    check(lambda files: ["./example", *files], tmp_path)
    widest = 0 if "avx512vl" in probe.flags(probe.host_cpuinfo()) else 1
    for build in (0, 1):
        # These bytes are floats of next to nothing, and integers that one may divide by.
        weights = f"_Alignas(64) const char net_weights{build}[] = {{[0 ... 1 << 20] = 1}};"
        (tmp_path / "spoilt.c").write_text(weights)
        sources = [folder / "example.c", "spoilt.c", folder / "libnet.a", "-Wl,-z,muldefs"]
        run("gcc", *sources, "-lm", "-o", "example", cwd=tmp_path)
        outputs, _ = standalone.through_files(
            lambda files: ["./example", *files], tmp_path, FEED.values(), expected()
        )
        assert (outputs[0].max() < 1e-9) == (build == widest)


@pytest.mark.full
@pytest.mark.parametrize(
    ("triple", "library", "instruction"),
    [
        ("x86_64-linux-musl", "libnet.so", "mulps"),
        ("x86_64-linux-android", "libnet.so", "mulps"),
        ("x86_64-apple-darwin", "libnet.dylib", "mulps"),
        ("x86_64-w64-mingw32", "net.dll", "mulps"),
        ("aarch64-none-linux-android", "libnet.so", "fmla"),
        ("armv7a-linux-androideabi", "libnet.so", r"vmla.f32\tq"),
        ("armv7l-linux-gnueabihf", "libnet.so", r"vm(ul|la).f32"),
        ("thumbv7em-none-eabi", "libnet.a", r"vmul.f32"),
        ("wasm32-wasi", "net.wasm", "f32x4.mul"),
    ],
)
def test_a_triple_alone_will_do(triple, library, instruction, tmp_path):
    target = {"kind": "llvm", "mtriple": triple}
    deploy.export_standalone(standalone.model(), tmp_path / "net", target=target)
    assert (tmp_path / "net" / library).is_file()
    assert re.search(instruction, llvm("llvm-objdump", "-d", tmp_path / "net/libnet.a"))
