"""Compiles the sources in src/ against TVM's runtime."""

from collections.abc import Sequence
from pathlib import Path

from tvm_ext.native import toolchain
from tvm_ext.native.cache import cached
from tvm_ext.native.runtime import LIBRARIES, include_folders, runtime_folder

SOURCES = Path(__file__).parent / "src"


def _with_headers(sources: Sequence[Path]) -> list[bytes]:
    folders = {SOURCES, *(source.parent for source in sources)}
    headers = sorted(header for folder in folders for header in folder.glob("*.h"))
    return [path.read_bytes() for path in [*sources, *headers]]


def build(output: str, sources: Sequence[Path], arch: str, flags: Sequence[str] = ()) -> Path:
    """The program, or the library if `output` ends in .so, that `sources` give for `arch`.

    It looks for TVM's runtime libraries beside itself, and the cache has them there.
    """
    runtime = runtime_folder(arch)
    command = [toolchain.cxx(arch), "-std=c++17", "-O2", "-s", "-fPIC", "-fvisibility=hidden"]
    if output.endswith(".so"):
        command += ["-shared", f"-Wl,-soname,{output}"]
    # Nothing names a symbol of libtvm_runtime: it registers its functions as it is loaded.
    link = ["-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed", "-ltvm_runtime", "-ltvm_ffi"]
    link += ["-Wl,--as-needed", "-ldl", *flags]

    def fill(folder: Path) -> None:
        search = [f"-isystem{include}" for include in include_folders()]
        search += [f"-I{SOURCES}", f"-L{runtime}"]
        toolchain.run([*command, *search, *map(str, sources), "-o", str(folder / output), *link])
        for name in LIBRARIES:
            (folder / name).symlink_to(Path("..", runtime.name, name))

    texts = _with_headers(sources)
    version = toolchain.run([command[0], "--version"])
    inputs: list[str | bytes] = [version, runtime.name, *command, *link, *texts]
    return cached(f"{Path(output).stem}-{arch}", inputs, fill) / output


def compile_object(source: Path, arch: str) -> Path:
    """The object file of `source`, to link into a model. It may use TVM's C interface alone."""
    command = [toolchain.cxx(arch), "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-c"]
    command += ["-fno-gnu-unique"]  # One such symbol would keep the model loaded for good.
    output = f"{source.stem}.o"

    def fill(folder: Path) -> None:
        search = [f"-isystem{include}" for include in include_folders()]
        toolchain.run([*command, *search, str(source), "-o", str(folder / output)])

    texts = _with_headers([source])
    inputs: list[str | bytes] = [toolchain.run([command[0], "--version"]), *command, *texts]
    return cached(f"{source.stem}-{arch}", inputs, fill) / output
