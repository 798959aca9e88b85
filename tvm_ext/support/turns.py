"""The timing harness: contestants take turns, and a turn gives the seconds of one run."""

import functools
import statistics
import time
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar, cast

from tvm_ext.support import progress
from tvm_ext.support.errors import Error
from tvm_ext.support.workers import Died, Worker

T = TypeVar("T")
Turn = Callable[[], float]

_SHORTEST_RUN = 1e-6


def take(turns: Sequence[Callable[[], float | None]], rounds: int) -> list[list[float]]:
    """Each one's seconds in every round. A turn that gives None is that contestant's last."""
    times: list[list[float]] = [[] for _ in turns]
    for number in range(rounds):
        progress.report("Timing", number, rounds)
        for place in range(len(turns)):
            # Rotating the order spreads a drifting clock over everyone.
            at = (number + place) % len(turns)
            if len(times[at]) == number and (seconds := turns[at]()) is not None:
                times[at].append(seconds)
    return times


def of_calls(call: Callable[[], object], seconds: float, warm_up: float = 0) -> Turn:
    """The median of the calls that fill `seconds`, after one or as many as fill `warm_up`."""

    def turn() -> float:
        first = _each_call(call, warm_up)[0]
        # A call that outlasts both has warmed itself up.
        if warm_up and first > max(seconds, warm_up):
            return first
        return statistics.median(_each_call(call, seconds))

    return turn


def _each_call(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = (start := time.perf_counter()) + seconds
    while not times or start < deadline:
        call()
        times.append((end := time.perf_counter()) - start)
        start = end
    return times


def of_batches(
    batch: Callable[[int], Sequence[float]], seconds: float, most: int | None = None
) -> Turn:
    """The median of `batch(runs)`, for runs that a board or a device must be given in advance.

    A turn has as many as fill `seconds` at the last one's pace, up to `most`.
    """
    pace = statistics.median(batch(1))

    def turn() -> float:
        nonlocal pace
        runs = max(round(seconds / max(pace, _SHORTEST_RUN)), 1)
        pace = statistics.median(batch(min(runs, most or runs)))
        return pace

    return turn


def wait_until_idle() -> None:
    """Return once this process's thread pools have stopped spinning, as they do after a run."""
    for _ in range(300):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


class Apart(Generic[T]):
    """A contestant in a fresh process, which is idle whenever it has answered.

    `set_up` starts there at once, and gives what `ready` is to return, and the turn. Any failure
    there is an `Error` here.
    """

    def __init__(self, set_up: Callable[[], tuple[T, Turn]]) -> None:
        self._worker: Worker[T | float] = Worker(fresh=True)
        self._worker.submit(functools.partial(_serve, set_up))

    def ready(self) -> T:
        """Wait for the set-up. Call it once, before any turn."""
        return cast(T, _alive(self._worker.result()))

    def turn(self) -> float:
        return cast(float, _alive(self._worker.resume()))

    def close(self) -> None:
        self._worker.stop()


def _serve(set_up: Callable[[], tuple[T, Turn]]) -> Generator[T | float, None, None]:
    reply: T | float
    reply, turn = set_up()
    while True:
        wait_until_idle()
        yield reply
        reply = turn()


def _alive(reply: T | Died) -> T:
    if isinstance(reply, Died):
        raise Error(reply.reason)
    return reply
