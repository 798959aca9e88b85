"""Operating systems, as LLVM's triples name them, and the presets for those other than Linux."""

import enum
from typing import NamedTuple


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


def system_of(triple: str) -> System:
    """A triple that is empty, or only an architecture, means this machine's system."""
    unnamed = System.OTHER if "-" in triple else System.LINUX
    return next((system for word, system in _WORDS.items() if word in triple), unnamed)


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
