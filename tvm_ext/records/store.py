"""The records in force: those that a user applies, and then the shipped ones."""

import contextlib
import functools
import itertools
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from tvm_ext import workloads
from tvm_ext.kernels import layouts
from tvm_ext.kernels.registry import Implementation
from tvm_ext.records import keys, log
from tvm_ext.records.record import Key, Record, Rematch, canonical
from tvm_ext.support.errors import Error, notice
from tvm_ext.workloads import operands
from tvm_ext.workloads.epilogue import FIRST_STEPS

SHIPPED = Path(__file__).parents[1] / "tuning_logs"


class Store:
    """Records by their keys. `source` names them to the user."""

    def __init__(self, records: Iterable[Record], source: str, shipped: bool = False) -> None:
        self.source = source
        self._by_key: dict[Key, list[Record]] = defaultdict(list)
        for record in records:
            self._by_key[record.key].append(record)
        self._machines = {key.machine for key in self._by_key}
        self._shipped = shipped
        self._said: set[str] = set()

    def covers(self, machine: str) -> bool:
        """Whether any record was measured on `machine`. A user is told if none was."""
        if machine not in self._machines and self._machines and not self._shipped:
            others = "; ".join(map(_describe, sorted(self._machines)[:3]))
            self._say(
                f"No record in {self.source} is for {_describe(machine)}. It has {others}. "
                "Compile for the target that tune printed, or tune for this one."
            )
        return machine in self._machines

    def current(self, key: Key, code_hash: str) -> list[Record]:
        """The records of `key` that were made by the template as it is now."""
        found = self._by_key.get(key, [])
        fresh = [record for record in found if record.code_hash == code_hash]
        if found and not fresh:
            self._say(
                f"{key.name} has changed since it was tuned, so its records in {self.source} are "
                "skipped. Tune again."
            )
        return fresh

    def has(self, key: Key) -> bool:
        """Whether `key` was ever measured, by whichever form of its template."""
        return key in self._by_key

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            notice(message)


def _describe(machine: str) -> str:
    data = json.loads(machine)
    hardware = data.get("hardware") if isinstance(data.get("hardware"), dict) else {}
    threads = f" with {hardware['cores']} threads" if "cores" in hardware else ""
    return f"{'an emulated ' if data.get('emulated') else ''}{hardware.get('name')}{threads}"


def winners(by_name: Mapping[str, Sequence[Record]]) -> dict[str, tuple[float, Record]]:
    """For each of one workload's implementations, its best record and the seconds to expect.

    Once there are rematches, only they count, since the fastest of many trials is partly lucky.
    Each is a ratio to the default, so those of different days compare.
    """
    rematches = [record for records in by_name.values() for record in records if record.rematch]
    if not rematches:
        timed = {name: [r for r in records if not r.error_no] for name, records in by_name.items()}
        best = {name: min(each, key=lambda r: r.seconds) for name, each in timed.items() if each}
        return {name: (record.seconds, record) for name, record in best.items()}
    default = _rematch(max(rematches, key=lambda record: record.timestamp)).against
    rematches = [record for record in rematches if _rematch(record).against == default]
    seconds = statistics.median(_rematch(record).seconds for record in rematches)
    found = {}
    for name in by_name:
        if own := [record for record in rematches if record.key.name == name]:
            record = min(own, key=lambda record: (-record.timestamp, _rematch(record).ratio))
            if not record.error_no:
                found[name] = (seconds * _rematch(record).ratio, record)
    return found


def _rematch(record: Record) -> Rematch:
    assert record.rematch
    return record.rematch


def key_of(
    machine: str, implementation: Implementation, workload: workloads.Workload, arrives: str
) -> Key:
    """The key of an implementation on a layer whose input is in the layout `arrives`."""
    follows = implementation.layout == layouts.ANY and arrives == layouts.BLOCKED
    kwargs = {"arrives": arrives} if follows else {}
    args = canonical([keys.brief(workload)])
    return Key(machine, implementation.name, args, canonical(kwargs))


def timed_as(
    source: Store, machine: str, offered: Sequence[Implementation], workload: workloads.Workload
) -> workloads.Workload:
    """The workload whose records in `source` count for `workload`.

    That is itself if it has any. Otherwise it is what release cb4f470 fused of the same layer. It
    stopped at the reshape that may follow a dense layer or a 1-D convolution.
    """
    links = tuple(operands.cut(link, FIRST_STEPS) for link in operands.links(workload))
    earlier = replace(workload, links=links) if isinstance(workload, workloads.Chain) else links[0]
    steps, shorter = operands.steps(earlier), []
    is_row = isinstance(earlier, workloads.Conv2D) and earlier.shape[2] == 1 < earlier.shape[3]
    if is_row or isinstance(earlier, workloads.Dense):
        shorter = [operands.with_steps(earlier, steps[:n]) for n in reversed(range(len(steps)))]

    def is_timed(layer: workloads.Workload) -> bool:
        forms = itertools.product(offered, (layouts.PLAIN, layouts.BLOCKED))
        return any(source.has(key_of(machine, each, layer, arrives)) for each, arrives in forms)

    return next(filter(is_timed, dict.fromkeys([workload, earlier, *shorter])), earlier)


def load(source: object) -> Store:
    """The records of a log, or of several logs or records."""
    records, names = [], []
    several = source if isinstance(source, Iterable) else [source]
    for each in [source] if isinstance(source, str | Record) else several:
        if isinstance(each, Record):
            records.append(each)
        elif isinstance(each, str | os.PathLike):
            records += _contenders(log.stream(each))
            names.append(Path(each).name)
        else:
            raise Error(
                f"Tuning records cannot be {type(each).__name__}.",
                "Give the path of a log, or a list of paths.",
            )
    return Store(records, ", ".join(names) or "the given records")


def _contenders(records: Iterable[Record]) -> list[Record]:
    """The rematches, and each task's fastest trial. A long log then takes little memory."""
    rematches: list[Record] = []
    fastest: dict[tuple[Key, str], tuple[float, Record]] = {}
    for record in records:
        task = record.key, record.code_hash
        if record.rematch:
            rematches.append(record)
        elif task not in fastest or record.seconds < fastest[task][0]:
            fastest[task] = record.seconds, record
    return [*rematches, *(record for _, record in fastest.values())]


#: The innermost first. None switches all records off.
_applied: ContextVar[tuple[Store, ...] | None] = ContextVar("tvm_ext_records", default=())


@contextlib.contextmanager
def applying(store: Store | None) -> Iterator[None]:
    """Within this block `store` comes first. With None, no record applies."""
    token = _applied.set(None if store is None else (store, *(_applied.get() or ())))
    try:
        yield
    finally:
        _applied.reset(token)


def in_force(machine: str) -> list[Store]:
    """The stores that have records of `machine`, in the order in which they are asked."""
    applied = _applied.get()
    if applied is None:
        return []
    setting = os.environ.get("TVM_EXT_RECORDS", "").strip().lower()
    if setting not in ("", "none"):
        raise Error(
            f"TVM_EXT_RECORDS is {setting!r}.",
            'It takes only "none". Give a log with --tuning-records, or as records=.',
        )
    shipped = () if setting else _shipped(SHIPPED, machine)
    return [store for store in (*applied, *shipped) if store.covers(machine)]


@functools.cache
def _shipped(folder: Path, machine: str) -> tuple[Store, ...]:
    """Parsing takes a while, so a log that never names the hardware is passed over."""
    name = json.dumps(json.loads(machine)["hardware"]["name"]).encode()
    paths = [path for path in sorted(folder.glob("*.jsonl")) if name in path.read_bytes()]
    return tuple(Store(log.read(path), f"tuning_logs/{path.name}", True) for path in paths)
