"""How trials are built and run."""

import abc
import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm import backend, isolation, timing
from tvm_ext.autotvm.device_worker import DeviceWorker
from tvm_ext.autotvm.program import Outcome
from tvm_ext.hardware import probe
from tvm_ext.records import record
from tvm_ext.records.record import ErrorNo
from tvm_ext.support.errors import Error


def check_positive(name: str, value: Any, whole: bool = False) -> None:
    """Refuse what is not a positive number."""
    kinds = int if whole else int | float
    if isinstance(value, bool) or not isinstance(value, kinds) or not 0 < value < math.inf:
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
        self._device_worker = DeviceWorker()

    def machine(self, target: Target) -> str:
        if targets.is_emulated(target):
            raise Error("An emulator's target cannot be tuned locally.", "Name its board.")
        backend.check_runs_here(target)
        return record.machine(target)

    def run(self, heats: Sequence[timing.Heat]) -> Iterator[tuple[int, list[Outcome], float]]:
        for position, heat in enumerate(heats):
            start, result = time.monotonic(), self._run_isolated(heat)
            if isinstance(result, isolation.Died):
                error_no = ErrorNo.RUN_TIMEOUT if result.timed_out else ErrorNo.RUNTIME_DEVICE
                result = timing.failed(heat, error_no, result.reason)
            yield position, result, time.monotonic() - start

    def _run_isolated(self, heat: timing.Heat) -> Any:
        if backend.is_cpu(heat.target):
            job = functools.partial(timing.run_here, heat)
            ((_, result, _),) = isolation.run_all([job], 1, self.limit(heat))
            return result
        result = self._device_worker.call(timing.run_here, heat, self.limit(heat))
        if isinstance(result, isolation.Died) or any(outcome.error_no for outcome in result):
            self._device_worker.stop()  # the kernel may have damaged the driver's state
        return result


@dataclass(frozen=True)
class MeasureOption:
    """What `measure_option` returns."""

    builder: LocalBuilder
    runner: Runner


def measure_option(builder: Any = "local", runner: Any = "local") -> MeasureOption:
    """A builder and a runner. "local" stands for the local one with its defaults."""
    builder = LocalBuilder() if builder == "local" else builder
    runner = LocalRunner() if runner == "local" else runner
    if not isinstance(builder, LocalBuilder) or not isinstance(runner, Runner):
        raise Error(
            f"Cannot measure with {type(builder).__name__} and {type(runner).__name__}.",
            "Give a LocalBuilder, then a LocalRunner or an RPCRunner.",
        )
    return MeasureOption(builder, runner)
