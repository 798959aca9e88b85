"""How trials are built and run."""

import abc
import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm import backend, timing
from tvm_ext.autotvm.program import Outcome
from tvm_ext.hardware import probe
from tvm_ext.records import record
from tvm_ext.records.record import ErrorNo
from tvm_ext.support.errors import Error
from tvm_ext.support.workers import Died, Worker


def check_positive(name: str, value: float, whole: bool = False) -> None:
    """Refuse what is not a positive number."""
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf:
        raise Error(f"{name} is {value!r}.", f"Give a positive {'whole ' * whole}number.")


class LocalBuilder:
    """Builds in `n_parallel` worker processes, by default one for each CPU."""

    def __init__(self, timeout: float = 60, n_parallel: int | None = None) -> None:
        self.timeout = timeout
        self.n_parallel = len(probe.allowed_cpus()) if n_parallel is None else n_parallel
        check_positive("timeout", timeout)
        check_positive("n_parallel", self.n_parallel, whole=True)


class Runner(abc.ABC):
    """Takes `repeat` times of each candidate, each from runs that fill `min_repeat_ms`."""

    def __init__(self, timeout: float, repeat: int, min_repeat_ms: float) -> None:
        check_positive("timeout", timeout)
        check_positive("repeat", repeat, whole=True)
        check_positive("min_repeat_ms", min_repeat_ms)
        self.timeout, self.repeat, self.min_repeat_ms = timeout, repeat, min_repeat_ms

    @abc.abstractmethod
    def machine(self, target: Target) -> str:
        """What its records of `target` are marked with. Refuses a target that it cannot time."""

    @abc.abstractmethod
    def run(self, heats: Sequence[timing.Heat]) -> Iterator[tuple[int, list[Outcome], float]]:
        """Each heat's position, outcomes and seconds, as it ends."""

    def width(self) -> int:
        """How many heats it runs at once."""
        return 1

    def limit(self, heat: timing.Heat) -> float:
        """The seconds that `heat` may take."""
        return self.timeout * len(heat.entrants) * max(heat.rounds / self.repeat, 1)


class LocalRunner(Runner):
    """Runs on this machine, one candidate at a time, in another process."""

    def __init__(self, timeout: float = 20, repeat: int = 3, min_repeat_ms: float = 15) -> None:
        super().__init__(timeout, repeat, min_repeat_ms)
        self._for_cpus: Worker[list[Outcome]] = Worker(fresh=False)
        self._for_gpus: Worker[list[Outcome]] = Worker(fresh=True)

    def machine(self, target: Target) -> str:
        if targets.is_emulated(target):
            raise Error("An emulator's target cannot be tuned locally.", "Name its board.")
        backend.check_runs_here(target)
        return record.machine(target)

    def run(self, heats: Sequence[timing.Heat]) -> Iterator[tuple[int, list[Outcome], float]]:
        for position, heat in enumerate(heats):
            start = time.monotonic()
            yield position, self._run_one(heat), time.monotonic() - start

    def _run_one(self, heat: timing.Heat) -> list[Outcome]:
        on_cpu = backend.is_cpu(heat.target)
        worker, is_sound = self._for_cpus if on_cpu else self._for_gpus, False
        try:
            result = worker.call(functools.partial(timing.run_here, heat), self.limit(heat))
            if isinstance(result, Died):
                error_no = ErrorNo.RUN_TIMEOUT if result.timed_out else ErrorNo.RUNTIME_DEVICE
                return timing.failed(heat, error_no, result.reason)
            is_sound = not any(outcome.error_no for outcome in result)
            return result
        finally:
            # A fork costs little, and a kernel that failed may have damaged the driver's state.
            if on_cpu or not is_sound:
                worker.stop()


@dataclass(frozen=True)
class MeasureOption:
    """What `measure_option` returns."""

    builder: LocalBuilder
    runner: Runner


def measure_option(
    builder: LocalBuilder | str = "local", runner: Runner | str = "local"
) -> MeasureOption:
    """A builder and a runner. "local" stands for the local one with its defaults."""
    builder = LocalBuilder() if builder == "local" else builder
    runner = LocalRunner() if runner == "local" else runner
    if not isinstance(builder, LocalBuilder) or not isinstance(runner, Runner):
        raise Error(
            f"Cannot measure with {type(builder).__name__} and {type(runner).__name__}.",
            "Give a LocalBuilder, then a LocalRunner or an RPCRunner.",
        )
    return MeasureOption(builder, runner)
