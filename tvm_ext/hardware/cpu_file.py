"""Reads a user's description of their own CPU from a TOML file. docs/targets.md has the format."""

import json
import re
import tomllib
from pathlib import Path

from tvm_ext.hardware.cpus import ARCHITECTURES, FEATURES, KIB, Cpu, architecture
from tvm_ext.support.errors import Error, refusing_extremes, suggest

FORMAT = "1"
_BYTES = {"b": 1, "bytes": 1} | {
    prefix + suffix: KIB**power
    for power, prefix in enumerate("km", 1)
    for suffix in ("", "b", "ib")
}
#: The keys that must be given: the units, the least and the most of each.
_AMOUNTS: dict[str, tuple[dict[str, int], int, int]] = {
    "cores": ({}, 1, 4096),
    "vector_width": ({"bit": 1, "bits": 1, "byte": 8, "bytes": 8}, 128, 512),
    "registers": ({}, 8, 32),
    "l1": (_BYTES, 4 * KIB, 4 * KIB * KIB),
    "l2": (_BYTES, 16 * KIB, 256 * KIB * KIB),
}
#: Those that may be, each a number for one core and one cycle.
_RATES = {"fma_ports": 8, "l3_bandwidth": 256, "memory_bandwidth": 256}
_KEYS = (*_AMOUNTS, *_RATES, "arch", "mcpu", "features", "name", "format")
_X86_BY_BITS = {128: "x86-64", 256: "x86-64-v3", 512: "x86-64-v4"}


def read(path: Path) -> Cpu:
    """The CPU that the file describes."""
    try:
        with refusing_extremes("it"):
            return _describe({"name": path.stem.strip()} | _table(path.read_bytes()))
    except (OSError, Error) as error:
        raise Error(f"{path}: {getattr(error, 'strerror', error)}") from None


def _table(raw: bytes) -> dict[str, str]:
    try:
        text = "\n".join(raw.decode(json.detect_encoding(raw)).replace("\xa0", " ").splitlines())
        # TOML wants quotes around `32 KiB`; people leave them out, and the meaning is plain.
        text = re.sub(r"(?m)^(\s*\w+\s*=\s*)([\d.]+ *[A-Za-z]+)(?=\s*(#|$))", r'\1"\2"', text)
        written = tomllib.loads(text)
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise Error(f"{error}.", 'Save it as UTF-8, with lines like: l1 = "32k"') from None
    table = {key.lower().replace("-", "_"): str(value).strip() for key, value in written.items()}
    if len(table) < len(written):
        raise Error("a key is given twice, in different spellings.", "Remove one of them.")
    return table


def _describe(table: dict[str, str]) -> Cpu:
    if table.get("format", FORMAT) != FORMAT:
        raise Error(f"format {table['format']} is not known to this release.", "Upgrade tvm_ext.")
    for key in sorted(table.keys() - _KEYS):
        raise Error(f"unknown key {key!r}.", suggest(key, _KEYS))
    if missing := [key for key in _AMOUNTS if key not in table]:
        raise Error(f"no value for {', '.join(missing)}.", f"Give all of: {', '.join(_AMOUNTS)}.")
    arch = architecture(table.get("arch", "aarch64").replace("x86-64", "x86_64"))
    if arch not in ARCHITECTURES:
        raise Error(f"unknown arch {table['arch']!r}.", suggest(arch, ARCHITECTURES))
    cores, bits, registers, l1, l2 = (_amount(key, table[key]) for key in _AMOUNTS)
    mcpus = _X86_BY_BITS if arch == "x86_64" else {128: ARCHITECTURES[arch][1]}
    if bits not in mcpus:
        raise Error(
            f"vector_width is {bits} bits, which {arch} does not have.",
            'NEON has 128 bits; with arch = "x86_64" it may be 128, 256 or 512.',
        )
    mcpu = table.get("mcpu", mcpus[bits])
    features = _features(table.get("features", ""), FEATURES.get(arch, {}))
    rates = (_amount(key, table[key]) if key in table else 0 for key in _RATES)
    return Cpu(table["name"], arch, mcpu, cores, bits // 32, registers, l1, l2, features, *rates)


def _features(written: str, known: dict[str, str]) -> tuple[str, ...]:
    """A list or a text of LLVM's names, or of those in /proc/cpuinfo."""
    spellings = {flag: name for name, flag in known.items()} | {name: name for name in known}
    words = re.findall(r"\w+", written.lower().replace("-", "_"))
    for word in (word for word in words if word not in spellings):
        raise Error(f"unknown feature {word[:40]!r}.", suggest(word, known))
    return tuple({spellings[word] for word in words})


def _amount(key: str, written: str) -> int:
    """A whole number, written bare or with one of the key's units."""
    units, least, most = _AMOUNTS.get(key) or ({}, 1, _RATES[key])
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)[\s-]*([A-Za-z]*)", written)
    number, unit = (float(parts[1]), parts[2]) if parts else (0.0, "")
    if unit and unit.lower() not in units:
        raise Error(f"{key} has the unknown unit {unit!r}.", suggest(unit.lower(), units))
    amount = number * units.get(unit.lower(), 1)
    if not (amount.is_integer() and least <= amount <= most):
        remedy = 'A bare number is bytes; write "32k" for KiB.' if units is _BYTES else ""
        raise Error(
            f"{key} is {written[:40] or 'empty'}, not a whole number from {least} to {most}.",
            remedy,
        )
    return int(amount)
