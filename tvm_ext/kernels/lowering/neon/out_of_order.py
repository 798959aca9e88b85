"""The reduction for a core that reorders: the fewest instructions, each load just before its use.

One `ld1` fills up to four registers and moves its pointer on to the next load's address.
"""

from collections.abc import Iterator, Sequence

from tvm_ext.kernels.lowering.neon.assembly import BIAS, PIXELS, WEIGHTS, Assembly
from tvm_ext.kernels.lowering.neon.products import PASSED, VECTOR_BYTES, Chunk, Loop

#: In one iteration. That is about 1 KiB of code, and leaves the loop's own instructions 1%.
_MOST_PRODUCTS = 288
_MOST_LOADED = 4


def write(code: Assembly, chunk: Chunk) -> None:
    reduction, (loops, copies) = chunk.reduction, _unrolled(chunk)
    code.count(loops)
    if reduction.start == "bias" and reduction.blocks <= _MOST_LOADED:
        # A copy between registers would take the slot of an `fmla`.
        code.sets_sums = True
        for pixel in range(len(reduction.pixels)):
            registers = _listed(code, reduction.sum_register(pixel, 0), reduction.blocks)
            code.lines.append(f"ld1 {registers}, [{BIAS}]")
    body = list(_body(code, chunk, copies, loops[-1] if loops else Loop(1, 0, 0)))
    if opening := code.opening(body):
        code.lines += [*opening, "b 2f", "1:", *body[: len(opening)]] if loops else opening
        code.lines += ["2:", *body[len(opening) :]]
    else:
        code.lines += ["1:", *body]
    code.repeat(loops)


def _unrolled(chunk: Chunk) -> tuple[list[Loop], list[tuple[int, int]]]:
    """The loops that remain, and the offsets in both factors of an iteration's chunks."""
    loops, copies = list(chunk.loops), [(0, 0)]
    while loops and loops[-1].extent != PASSED:
        room = max(_MOST_PRODUCTS // (chunk.products * len(copies)), 1)
        count = max(each for each in range(1, room + 1) if loops[-1].extent % each == 0)
        loops[-1], inner = loops[-1].split(count)
        moves = [(at * inner.pixels, at * inner.weights) for at in range(count)]
        copies = [(a + x, b + w) for a, b in moves for x, w in copies]
        if loops[-1].extent > 1:
            break
        loops.pop()
    return loops, copies


def _body(
    code: Assembly, chunk: Chunk, copies: Sequence[tuple[int, int]], loop: Loop
) -> Iterator[str]:
    pixels = [x + start for x, _ in copies for start in chunk.starts]
    weights = [w + offset for _, w in copies for offset in chunk.weights]
    yield from code.prefetches(len(weights))
    # The last load moves on to the first of the next iteration.
    pixels.append(loop.pixels)
    weights.append(loop.weights)
    held, first, lanes = range(0), len(chunk.starts), chunk.reduction.lanes
    for copy in range(len(copies)):
        register = 0
        while register < first:
            following = pixels[copy * first + register :]
            count = _adjacent(following, lanes, first - register)
            yield _load(code, PIXELS, following, register, count)
            register += count
        for at, products in enumerate(chunk.weights.values(), copy * len(chunk.weights)):
            if at not in held:
                held = range(at, at + _adjacent(weights[at:], lanes, chunk.spare))
                yield _load(code, WEIGHTS, weights[at:], first, len(held))
            yield from (each.text(first + held.index(at)) for each in products)


def _adjacent(offsets: Sequence[int], lanes: int, room: int) -> int:
    count, most = 1, min(room, _MOST_LOADED, len(offsets) - 1)
    while count < most and offsets[count] == offsets[0] + count * lanes:
        count += 1
    return count


def _load(code: Assembly, pointer: str, offsets: Sequence[int], register: int, count: int) -> str:
    size = (offsets[count] - offsets[0]) * code.reduction.item_bytes
    move = f"#{size}" if size == count * VECTOR_BYTES else code.constant(size)
    return f"ld1 {_listed(code, register, count)}, [{pointer}], {move}"


def _listed(code: Assembly, first: int, count: int) -> str:
    names = (f"v{first + at}.{code.reduction.arrangement}" for at in range(count))
    return f"{{{', '.join(names)}}}"
