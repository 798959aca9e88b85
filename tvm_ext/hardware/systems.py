"""Operating systems, as LLVM's triples name them, and the presets for those other than Linux."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple


class System(enum.StrEnum):
    LINUX = "Linux"
    MUSL = "Linux with musl"
    ANDROID = "Android"
    WINDOWS = "Windows"
    MACOS = "macOS"
    WASM = "WebAssembly"
    BARE_METAL = "bare metal"
    OTHER = "another system"


#: The first word that a triple contains decides: Android's also say "linux", and some say "none".
_WORDS = {
    "android": System.ANDROID,
    "musl": System.MUSL,
    "linux": System.LINUX,
    "windows": System.WINDOWS,
    "mingw": System.WINDOWS,
    "macos": System.MACOS,
    "darwin": System.MACOS,
    "wasm32": System.WASM,
    "none": System.BARE_METAL,
    "eabi": System.BARE_METAL,
}


def triple_of(target: Mapping[str, Any]) -> str:
    """That of a target's CPU, from the target's JSON. It is empty for this machine."""
    return str(target.get("mtriple") or target.get("host", {}).get("mtriple", ""))


def system_of(triple: str) -> System:
    """A triple that is empty, or only an architecture, means this machine's system."""
    unnamed = System.OTHER if "-" in triple else System.LINUX
    return next((system for word, system in _WORDS.items() if word in triple), unnamed)


def with_vendor(triple: str) -> str:
    """`triple` with each word in its place. Compilers mend the usual short forms; TVM does not.

    LLVM would take "linux" for the vendor, and miss the system's calling convention.
    """
    arch, *rest = triple.replace("mingw32", "windows-gnu").split("-")
    is_short = len(rest) < 3 and rest[:1] in (["linux"], ["none"], ["windows"])
    return "-".join([arch, *(["unknown"] if is_short else []), *rest])


class Preset(NamedTuple):
    #: One of `cpus.PRESETS`: the least that such a system runs on.
    cpu: str
    triple: str


PRESETS = {
    "android-arm64": Preset("cortex-a53", "aarch64-linux-android21"),
    "android-armv7": Preset("cortex-a9", "armv7a-linux-androideabi21"),
    "windows-x86-64": Preset("avx2", "x86_64-pc-windows-msvc"),
    "macos-arm64": Preset("apple-silicon", "arm64-apple-macos11"),
}
