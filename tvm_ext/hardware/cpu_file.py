"""Reads a user's description of their own CPU from a TOML file. docs/targets.md has the format."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from tvm_ext.hardware.cpus import ARCHITECTURES, KIB, Cpu, architecture
from tvm_ext.support.errors import Error, suggest

FORMAT = 1
_REQUIRED = ("cores", "vector_width", "registers", "l1", "l2")
_KEYS = (*_REQUIRED, "arch", "mcpu", "name", "format")
_BYTES = {"b": 1, "bytes": 1} | {
    prefix + suffix: scale
    for prefix, scale in (("k", KIB), ("m", KIB * KIB))
    for suffix in ("", "b", "ib")
}
_BITS = {"bit": 1, "bits": 1, "byte": 8, "bytes": 8}
_X86_BY_LANES = {4: "x86-64", 8: "x86-64-v3", 16: "x86-64-v4"}


def read(path: Path) -> Cpu:
    """The CPU that the file describes."""
    try:
        return _describe(_table(path), default_name=path.stem)
    except Error as error:
        raise Error(f"{path}: {error}") from None


def _table(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise Error(f"{error.strerror}.") from None
    except UnicodeError:
        raise Error("this is not UTF-8 text.", "Save it as UTF-8.") from None
    text = "\n".join(text.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    # TOML wants quotes around `32 KiB`; people leave them out, and the meaning is plain.
    text = re.sub(r"(?m)^(\s*\w+\s*=\s*)([\d.]+ *[A-Za-z]+)(?=\s*(#|$))", r'\1"\2"', text)
    try:
        written = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{error}.", 'Each line should read like: l1 = "32k"') from None
    table = {key.lower().replace("-", "_"): value for key, value in written.items()}
    if len(table) < len(written):
        raise Error("a key is given twice, in different spellings.", "Remove one of them.")
    return table


def _describe(table: dict[str, Any], default_name: str) -> Cpu:
    if str(table.get("format", FORMAT)).strip() != str(FORMAT):
        raise Error(f"format {table['format']!r} is not known to this release.", "Upgrade tvm_ext.")
    for key in table:
        if key not in _KEYS:
            raise Error(f"unknown key {key!r}.", suggest(key, _KEYS))
    if missing := [key for key in _REQUIRED if key not in table]:
        raise Error(f"no value for {', '.join(missing)}.", f"Give all of: {', '.join(_REQUIRED)}.")
    arch = architecture(str(table.get("arch", "aarch64")).strip().replace("x86-64", "x86_64"))
    if arch not in ARCHITECTURES:
        raise Error(f"unknown arch {table['arch']!r}.", suggest(arch, ARCHITECTURES))
    bits = _amount(table, "vector_width", _BITS, 128, 512)
    if bits not in ((128, 256, 512) if arch == "x86_64" else (128,)):
        raise Error(
            f"vector_width is {bits} bits, which {arch} does not have.",
            'NEON has 128 bits; with arch = "x86_64" it may be 128, 256 or 512.',
        )
    lanes = bits // 32
    mcpu = _X86_BY_LANES[lanes] if arch == "x86_64" else ARCHITECTURES[arch][1]
    return Cpu(
        name=str(table.get("name", default_name)).strip(),
        arch=arch,
        mcpu=str(table.get("mcpu", mcpu)).strip(),
        cores=_amount(table, "cores", {}, 1, 4096),
        lanes=lanes,
        registers=_amount(table, "registers", {}, 8, 32),
        l1=_amount(table, "l1", _BYTES, 4 * KIB, 4 * KIB * KIB),
        l2=_amount(table, "l2", _BYTES, 16 * KIB, 256 * KIB * KIB),
    )


def _amount(table: dict[str, Any], key: str, units: dict[str, int], least: int, most: int) -> int:
    """A whole number, written bare or with one of `units`."""
    written = table[key]
    parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)[\s-]*([A-Za-z]*)\s*", str(written))
    if not parts:
        raise Error(f"{key} is {written!r}, which is not a number.")
    unit = parts[2].lower()
    if unit and unit not in units:
        remedy = suggest(unit, units) if units else "Give a bare number."
        raise Error(f"{key} has the unknown unit {parts[2]!r}.", remedy)
    amount = float(parts[1]) * units.get(unit, 1)
    if not (amount.is_integer() and least <= amount <= most):
        remedy = 'A bare number is bytes; write "32k" for KiB.' if units is _BYTES else ""
        raise Error(f"{key} is {written!r}, not a whole number from {least} to {most}.", remedy)
    return int(amount)
