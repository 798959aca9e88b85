"""The kinds of knob, and the candidates of those that describe loops."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import s_tir, tirx

from tvm_ext.support.errors import Error, suggest

#: The kinds, as logs name them.
SPLIT, REORDER, ANNOTATE, OTHER = "sp", "re", "an", "ot"

_ANNOTATIONS = {"none": None, "unroll": "unroll", "vec": "vectorize"}
_ANNOTATE_POLICIES = {
    "try_unroll": ("none", "unroll"),
    "try_vec": ("none", "vec"),
    "try_unroll_vec": ("none", "unroll", "vec"),
}
_MOST_REORDERED = 7

Loop: TypeAlias = s_tir.schedule.LoopRV
#: A length, a TE axis, or a loop as `sch.get(loop)` gives it.
Axis: TypeAlias = int | tirx.IterVar | tirx.For


@dataclass(frozen=True)
class Knob:
    """A choice that a template leaves open. `val` is the value in force."""

    candidates: tuple[Any, ...]
    val: Any
    kind: str = OTHER

    @property
    def size(self) -> tuple[int, ...]:
        """A split's factors, outermost first."""
        return tuple(self.val)

    def apply(self, sch: s_tir.Schedule, loops: Loop | Sequence[Loop]) -> list[Loop]:
        """Split one loop, or reorder or annotate several. Returns the loops, outermost first."""
        if self.kind == SPLIT:
            return list(sch.split(loops, [None, *self.val[1:]]))
        if self.kind == OTHER:
            raise Error("A knob from define_knob cannot be applied.", "Use its value, .val.")
        if len(loops) != len(self.val):
            raise Error(f"The knob is for {len(self.val)} loops, but is given {len(loops)}.")
        if self.kind == REORDER:
            ordered = [loops[position] for position in self.val]
            sch.reorder(*ordered)
            return ordered
        for loop, annotation in zip(loops, self.val, strict=True):
            if primitive := _ANNOTATIONS[annotation]:
                getattr(sch, primitive)(loop)
        return list(loops)


def plain(value: object) -> Any:
    """A knob's value as it comes back from JSON."""
    if isinstance(value, tuple | list | range):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {str(name): plain(each) for name, each in value.items()}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dataclass_fields__"):
        return [plain(getattr(value, name)) for name in value.__dataclass_fields__]
    raise Error(
        f"A knob's value cannot be {type(value).__name__}, which a log cannot hold.",
        "Use numbers, strings, and tuples of them.",
    )


def extent_of(axis: Axis) -> int:
    """The length of an axis."""
    try:
        extent = int(getattr(getattr(axis, "dom", axis), "extent", axis))
    except (TypeError, ValueError):
        extent = 0
    if extent < 1:
        raise Error(f"Cannot split {axis!r}.", "Give a length, a TE axis or sch.get(loop).")
    return extent


def splits(extent: int, parts: int, policy: str, largest: int | None) -> list[tuple[int, ...]]:
    """Ways to cover `extent` with `parts` loops, of which the inner ones are at most `largest`."""
    policies = ("factors", "power2", "verbose")
    if policy not in policies:
        raise Error(f"Unknown split policy {policy!r}.", suggest(str(policy), policies))
    if not isinstance(parts, int) or parts < 2:
        raise Error(f"num_outputs is {parts!r}.", "Give a whole number of 2 or more.")
    sizes: set[int] = set()
    if policy != "power2":
        small = [size for size in range(1, math.isqrt(extent) + 1) if extent % size == 0]
        sizes |= {*small, *(extent // size for size in small)}
    if policy != "factors":
        sizes |= {1 << power for power in range(extent.bit_length())}
    inner: list[tuple[int, ...]] = [()]
    for _ in range(parts - 1):
        inner = [
            (*chosen, size)
            for chosen in inner
            for size in sorted(sizes)
            if size <= (largest or extent) and size * math.prod(chosen) <= extent
            if policy != "factors" or extent % (size * math.prod(chosen)) == 0
        ]
    return [with_outer(extent, chosen) for chosen in inner]


def with_outer(extent: int, inner: Sequence[int]) -> tuple[int, ...]:
    """All the factors of a split, given those after the first."""
    if not inner or min(inner) < 1:
        raise Error(f"{list(inner)} cannot be the inner factors of a split.", "Each is 1 or more.")
    return (-(-extent // math.prod(inner)), *inner)


def orders(count: int, policy: str) -> list[tuple[int, ...]]:
    """Permutations of `count` loops, the given order first."""
    if policy not in ("all", "identity"):
        known = ["all", "identity", "candidate"]
        raise Error(f"Unknown reorder policy {policy!r}.", suggest(str(policy), known))
    if policy == "all" and count > _MOST_REORDERED:
        raise Error(f"{count} loops have too many orders.", "List those to try as candidate=.")
    return list(itertools.permutations(range(count))) if policy == "all" else [tuple(range(count))]


def annotations(count: int, policy: str) -> list[tuple[str, ...]]:
    """Ways to annotate `count` loops. At most one is vectorised."""
    if policy not in _ANNOTATE_POLICIES:
        raise Error(
            f"Unknown annotate policy {policy!r}.", suggest(str(policy), _ANNOTATE_POLICIES)
        )
    ways = itertools.product(_ANNOTATE_POLICIES[policy], repeat=count)
    return [way for way in ways if way.count("vec") <= 1]
