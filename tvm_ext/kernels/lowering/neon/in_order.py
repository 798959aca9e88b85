"""The reduction for a Cortex-A53 or A55, which issue in order, as a software pipeline.

There a 128-bit load keeps `fmla` waiting for two cycles. So a vector comes in three pieces: its
low half, its high half into a general register, and an insertion. An A55 issues any of them beside
an `fmla`. An A53 does that only for the second, but it can pair the first with an insertion.

Time is counted in slots of one `fmla`. An iteration overlaps the end of the one before it.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tvm_ext.kernels.lowering.neon.assembly import PIXELS, WEIGHTS, Assembly
from tvm_ext.kernels.lowering.neon.products import Chunk

#: From a load to its insertion, and from that to the first product.
_LATENCY = 3
#: A load needs no more lead than this, and would hold a general register for longer.
_MOST_LEAD = 10
_MOST_SKEW = 4
#: The bytes from its pointer at which a load of 64 bits can start, whatever its alignment.
_REACH = range(-256, 248)
#: The order within a slot, which keeps its two loads apart. A late high half goes first.
_LATE_HIGH, _LOW, _INSERT, _HIGH, _PRODUCT = range(5)


@dataclass
class _Load:
    """Its register is free from the slot `free` on, and is first read in the slot `due`."""

    pointer: str
    offset: int
    register: int
    free: int
    due: int
    low: int = 0
    high: int = 0
    insert: int = 0


class _Order(NamedTuple):
    #: Each one's slot and text.
    products: list[tuple[int, str]]
    loads: list[_Load]

    @property
    def slack(self) -> tuple[int, int]:
        """Enough to hide each load if possible, and then as few loads at once as possible."""
        least = min(each.due - each.free for each in self.loads)
        dues = sorted(each.due for each in self.loads)
        gaps = sum(min(after - before, _LATENCY) for before, after in itertools.pairwise(dues))
        return min(least, 2 * _LATENCY), gaps


def write(code: Assembly, chunk: Chunk, pairs_loads: bool) -> None:
    """With `pairs_loads`, for an A53."""
    rings, skews = range(1, chunk.spare + 1), range(1, _MOST_SKEW + 1)
    orders = (_ordered(chunk, ring, skew) for skew in skews for ring in reversed(rings))
    order = max(filter(None, orders), key=lambda each: each.slack)
    period = chunk.products
    # Each load is issued within one period from here.
    start = min(max(each.due for each in order.loads) - _LATENCY - period, 0)
    start = max(start, max(order.products)[0] + 1 - 2 * period)
    start = max(start, max(each.free for each in order.loads) + 1 - period)
    _place(order.loads, start, period, pairs_loads)

    def emit(*stages: int) -> None:
        _emit(code, chunk, order, range(start, start + period), stages)

    code.count(chunk.loops)
    begin = len(code.lines)
    emit(0)
    opening = code.opening(code.lines[begin:])
    code.lines[begin : begin + len(opening)] = opening
    if chunk.loops:
        code.lines += ["b 2f", "1:"]
        emit(0, 1)
        code.lines.append("2:")
        code.repeat(chunk.loops)
    emit(1)


def _ordered(chunk: Chunk, ring: int, skew: int) -> _Order | None:
    """Each pixel runs `skew` slots behind the last, so that their registers come free in turn.

    The weights take turns in `ring` registers. None if one would be needed twice at once.
    """
    count, period, first = len(chunk.reduction.pixels), chunk.products, len(chunk.starts)
    timed = [
        (*divmod(at * count + each.pixel * skew, len(chunk.weights) * count), each, at, offset)
        for at, (offset, products) in enumerate(chunk.weights.items())
        for each in products
    ]
    products, reads = [], dict[tuple[int, str, int], list[int]]()
    for rank, (lap, _, product, at, offset) in enumerate(sorted(timed, key=lambda x: x[1:3])):
        slot, weight = lap * period + rank, first + at % ring
        products.append((slot, product.text(weight)))
        reads.setdefault((product.holder, PIXELS, chunk.starts[product.holder]), []).append(slot)
        reads.setdefault((weight, WEIGHTS, offset), []).append(slot)
    loads = []
    for (register, pointer, offset), slots in reads.items():
        # The last read before this value's first, in this iteration or the one before.
        others = [each for key, each in reads.items() if key[0] == register]
        ends = [max(each) - period * (min(each) >= min(slots)) for each in others]
        loads.append(_Load(pointer, offset, register, max(ends) + 1, min(slots)))
    is_sound = all(each.free <= min(each.due, period - 1) for each in loads)
    return _Order(products, loads) if is_sound and max(products)[0] < 2 * period else None


def _place(loads: list[_Load], start: int, period: int, pairs_loads: bool) -> None:
    """Give each piece a slot of its own if it can. Loads stay within `period` from `start`."""
    taken, unpaired = Counter[int](), Counter[int]()

    def take(slots: Iterable[int], otherwise: int) -> int:
        slot = min(slots, key=lambda each: taken[each % period], default=otherwise)
        taken[slot % period] += 1
        return slot

    loads.sort(key=lambda each: (min(each.due - each.free, _MOST_LEAD), each.due))
    for load in loads:
        first = max(load.free, min(load.due - _MOST_LEAD, start + period - 1), start)
        load.low = take(range(first, min(load.due - 2 * _LATENCY + 1, start + period)), first)
        unpaired[load.low % period] += pairs_loads
    for load in loads:
        slots = range(load.low + _LATENCY, load.due - _LATENCY + 2)
        if shared := [each for each in slots if unpaired[each % period]]:
            load.insert = shared[0]
            unpaired[load.insert % period] -= 1
        else:
            load.insert = take(slots, (load.low + load.due + 1) // 2)
    for load in loads:
        last = min(max(load.insert - min(_LATENCY, period - 1), start), start + period - 1)
        load.high = take(
            range(last, max(last - 2 * _LATENCY, start - 1, load.insert - period), -1), last
        )


def _carriers(loads: list[_Load], period: int) -> Iterator[int]:
    """For each load, the number of a general register that is free from `high` to `insert`."""
    busy: list[set[int]] = []
    for load in loads:
        slots = {each % period for each in range(load.high, load.insert + 1)}
        number = next((at for at, used in enumerate(busy) if not used & slots), len(busy))
        busy += [set()] * (number == len(busy))
        busy[number] |= slots
        yield number


def _emit(
    code: Assembly, chunk: Chunk, order: _Order, window: range, stages: tuple[int, ...]
) -> None:
    """Stage 0 is what an iteration does within `window`, and stage 1 the rest."""
    period, at = len(window), dict.fromkeys((PIXELS, WEIGHTS), 0)
    events = [(slot, _PRODUCT, number) for number, (slot, _) in enumerate(order.products)]
    for number, load in enumerate(order.loads):
        events += [(load.low, _LOW, number), (load.insert, _INSERT, number)]
        events.append((load.high, _HIGH if load.high < load.insert else _LATE_HIGH, number))
    size = chunk.reduction.item_bytes
    carriers = [code.scratch(f"half{each}") for each in _carriers(order.loads, period)]

    def address(load: _Load, skipped: int) -> str:
        if (load.offset - at[load.pointer]) * size not in _REACH:
            code.advance(load.pointer, load.offset - at[load.pointer])
            at[load.pointer] = load.offset
        return f"[{load.pointer}, #{(load.offset - at[load.pointer]) * size + skipped}]"

    if 0 in stages:
        code.lines += code.prefetches(len(chunk.weights))
    for slot, kind, number in sorted(events, key=lambda x: ((x[0] - window.start) % period, x[1])):
        if int(slot not in window) not in stages:
            continue
        if kind == _PRODUCT:
            line = order.products[number][1]
        elif kind == _INSERT:
            line = f"ins v{order.loads[number].register}.d[1], {carriers[number]}"
        elif kind == _LOW:
            line = f"ldr d{order.loads[number].register}, {address(order.loads[number], 0)}"
        else:
            line = f"ldr {carriers[number]}, {address(order.loads[number], 8)}"
        code.lines.append(line)
    if 0 in stages and chunk.loops:
        step = chunk.loops[-1]
        code.advance(PIXELS, step.pixels - at[PIXELS])
        code.advance(WEIGHTS, step.weights - at[WEIGHTS])
