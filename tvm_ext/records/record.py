"""One measurement, and the line of JSON that stores it. docs/tuning.md defines the format."""

import enum
import functools
import json
import math
import statistics
from typing import Any, NamedTuple

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.records import keys, versions
from tvm_ext.support.versions import SUPPORTED

VERSION = "tvm_ext/1"
#: No time comes near this, and below it their sums and products stay finite.
_LARGEST = 1e100


class ErrorNo(enum.IntEnum):
    """How a trial ended. The numbers are AutoTVM's."""

    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST = 2
    RUNTIME_DEVICE = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7


class Key(NamedTuple):
    """What was measured, and where. All but `name` are canonical JSON."""

    machine: str
    name: str
    args: str
    kwargs: str


class Rematch(NamedTuple):
    """A time that was taken in turns with the default, `against`, which took `seconds`.

    `ratio` is a cautious bound on this record's time over the default's.
    """

    against: str
    seconds: float
    ratio: float


class Record(NamedTuple):
    """One trial. `entity` lists [name, kind, value] for each knob; `costs` are in seconds."""

    key: Key
    code_hash: str
    position: int | None
    entity: list[list[Any]]
    costs: list[float]
    error_no: int
    all_cost: float
    timestamp: float
    is_default: bool = False
    layouts: list[str] | None = None
    error: str = ""
    rematch: Rematch | None = None

    @property
    def knobs(self) -> dict[str, Any]:
        """Each knob's value, as JSON has it."""
        return {name: value for name, _, value in self.entity}

    @property
    def seconds(self) -> float:
        """The median cost; infinite for a failed trial."""
        return math.inf if self.error_no else statistics.median(self.costs)


def canonical(data: object) -> str:
    """JSON that is equal for equal data."""
    return json.dumps(data, sort_keys=True)


def machine(target: Target, is_emulated: bool | None = None) -> str:
    """What a record must have been measured on, to apply to `target`."""
    if is_emulated is None:
        is_emulated = targets.is_emulated(target)
    return _machine(target.kind.name, targets.hardware(target), is_emulated)


@functools.lru_cache(maxsize=64)
def _machine(kind: str, hardware: Cpu | Gpu, is_emulated: bool) -> str:
    return canonical({"kind": kind, "hardware": keys.brief(hardware), "emulated": is_emulated})


def encode(record: Record) -> str:
    """The record's line, without its end."""
    data: dict[str, Any] = {
        "input": _whole(record.key),
        "config": {
            "index": record.position,
            "code_hash": record.code_hash,
            "entity": record.entity,
        },
        "result": [record.costs, int(record.error_no), record.all_cost, record.timestamp],
        "version": VERSION,
        "tvm_version": SUPPORTED["apache-tvm"],
    }
    optional = {
        "default": record.is_default,
        "layouts": record.layouts,
        "error": record.error,
        "rematch": record.rematch and record.rematch._asdict(),
    }
    return json.dumps(data | {name: value for name, value in optional.items() if value})


@functools.lru_cache(maxsize=1024)
def _whole(key: Key) -> list[Any]:
    where = keys.machine_as(keys.whole, json.loads(key.machine))
    args = keys.args_as(keys.whole, json.loads(key.args))
    return list(json.loads(canonical([where, key.name, args, json.loads(key.kwargs)])))


def decode_key(data: Any) -> Key:
    """The key that a line's "input" stands for. Raises `ValueError` or `TypeError`."""
    where, name, args, kwargs = data
    if (type(where), type(name), type(args), type(kwargs)) != (dict, str, list, dict):
        raise ValueError('"input" is not [machine, name, args, kwargs]')
    where, args = keys.machine_as(keys.brief, where), keys.args_as(keys.brief, args)
    return Key(canonical(where), name, canonical(args), canonical(kwargs))


def _is_positive(number: object) -> bool:
    return isinstance(number, int | float) and 0 < number < _LARGEST


def decode(key: Key, data: dict[str, Any]) -> Record:
    """The record, given the rest of its line. Raises `ValueError`, `TypeError` or `KeyError`."""
    config = data["config"]
    costs, error_no, all_cost, timestamp = data["result"]
    if type(error_no) is not int or type(costs) is not list or not (costs or error_no):
        raise ValueError('"result" is not [costs, error_no, all_cost, timestamp]')
    for cost in costs:
        if not _is_positive(cost):
            raise ValueError("a cost is not a positive number")
    entity, code_hash = config["entity"], config["code_hash"]
    for name, _, _ in entity:
        if type(name) is not str:
            raise ValueError("a knob has no name")
    if type(code_hash) is not str or not abs(timestamp) + abs(all_cost) < _LARGEST:
        raise ValueError("the code hash or a time is not valid")
    rematch = Rematch(**data["rematch"]) if "rematch" in data else None
    if rematch and not (_is_positive(rematch.ratio) and _is_positive(rematch.seconds)):
        raise ValueError('"rematch" has a number that is not positive')
    return Record(
        key,
        versions.upgraded(code_hash),
        config["index"],
        entity,
        costs,
        error_no,
        all_cost,
        timestamp,
        "default" in data and bool(data["default"]),
        data.get("layouts"),
        data.get("error", ""),
        rematch,
    )
