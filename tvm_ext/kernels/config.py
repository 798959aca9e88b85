"""The knobs of one implementation on one workload, and the values chosen for them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from tvm_ext.kernels import knobs
from tvm_ext.kernels.knobs import Knob
from tvm_ext.support.errors import Error, suggest

_Value = TypeVar("_Value")


class InstantiationError(Error):
    """The knobs' values make no kernel, or none that this hardware could run well."""


class Config:
    """The `cfg` that an implementation is given.

    A template defines its knobs as it runs. Each takes its value from `chosen`, or else its
    default. Defaults may depend on earlier knobs' values; candidates must not, so that the knobs
    span a grid.
    """

    def __init__(self, hardware: Any, chosen: Mapping[str, object] | None = None) -> None:
        #: A `Cpu` or a `Gpu`. Which it is, only the template knows.
        self.hardware = hardware
        self.knobs: dict[str, Knob] = {}
        self.flop = 0
        self._chosen = dict(chosen or {})

    def define_knob(
        self, name: str, candidates: Sequence[_Value], default: _Value | None = None
    ) -> _Value:
        """Define a knob, unless it is defined already, and return its value.

        Without a `default`, the first candidate is the default.
        """
        return self._define(name, knobs.OTHER, candidates, default).val

    def define_shortlist(
        self,
        name: str,
        likely: Sequence[_Value],
        possible: Iterable[_Value],
        default: _Value | None = None,
    ) -> _Value:
        """`define_knob` for candidates that a cost model picked.

        A record may hold any of `possible`, and so outlives a change of that model.
        """
        wanted = knobs.plain(self._chosen.get(name))
        held = [x for x in possible if knobs.plain(x) == wanted] if name in self._chosen else []
        return self.define_knob(name, list(dict.fromkeys([*likely, *held])), default)

    def define_split(
        self,
        name: str,
        axis: knobs.Axis,
        policy: str = "factors",
        *,
        num_outputs: int = 2,
        max_factor: int | None = None,
        filter: Callable[[Knob], bool] | None = None,
        candidate: Sequence[Sequence[int]] | None = None,
        default: Sequence[int] | None = None,
    ) -> Knob:
        """Define a split of `axis` into `num_outputs` loops. A first factor may be given as -1.

        The policy "factors" divides exactly, "power2" may leave a tail, and "verbose" is both.
        By default, the innermost loop comes closest to one vector.
        """
        extent = knobs.extent_of(axis)
        if candidate is None:
            ways = knobs.splits(extent, num_outputs, policy, max_factor)
        else:
            ways = [knobs.with_outer(extent, way[1:]) for way in candidate]
        ways = [way for way in ways if not filter or filter(Knob((), way, knobs.SPLIT))]
        if default is not None:
            default = knobs.with_outer(extent, default[1:])
        elif ways:
            default = min(ways, key=lambda way: abs(way[-1] - self.hardware.lanes))
        return self._define(name, knobs.SPLIT, ways, default)

    def define_reorder(
        self,
        name: str,
        axes: Sequence[object],
        policy: str = "all",
        *,
        candidate: Sequence[Sequence[object]] | None = None,
    ) -> Knob:
        """Define an order of `axes`: any, or one of the lists of them in `candidate`."""
        if candidate is None:
            return self._define(name, knobs.REORDER, knobs.orders(len(axes), policy))
        positions = {id(axis): position for position, axis in enumerate(axes)}
        orders = [tuple(positions.get(id(axis), -1) for axis in order) for order in candidate]
        if any(sorted(order) != list(range(len(axes))) for order in orders):
            raise Error(f"A candidate of the knob {name!r} is not an order of its axes.")
        return self._define(name, knobs.REORDER, orders)

    def define_annotate(self, name: str, axes: Sequence[object], policy: str) -> Knob:
        """Define a mark for each of `axes`: "try_unroll", "try_vec" or "try_unroll_vec"."""
        return self._define(name, knobs.ANNOTATE, knobs.annotations(len(axes), policy))

    def add_flop(self, count: int) -> None:
        """Count operations, so that the tuner can show GFLOP/s."""
        self.flop += int(count)

    def raise_error(self, reason: str) -> NoReturn:
        """Rule these values out. The tuner builds nothing, and spends no trial on them."""
        raise InstantiationError(reason)

    def _define(
        self, name: str, kind: str, candidates: Sequence[object], default: object = None
    ) -> Knob:
        if name in self.knobs:
            return self.knobs[name]
        if len(candidates) == 0:
            raise Error(f"The knob {name!r} has no candidates.")
        options = tuple(candidates)
        value = self._chosen.get(name, options[0] if default is None else default)
        # A value from a log has lost its type: the candidate that it stands for takes its place.
        known, wanted = list(options), value
        if value not in options:
            known, wanted = knobs.plain(options), knobs.plain(value)
        if wanted not in known:
            raise InstantiationError(
                f"{value!r} is not among the candidates of the knob {name!r}.",
                "If it comes from a tuning log, tune again." if name in self._chosen else "",
            )
        self.knobs[name] = Knob(options, options[known.index(wanted)], kind)
        return self.knobs[name]

    def __getitem__(self, name: str) -> Knob:
        if name not in self.knobs:
            raise Error(f"No knob {name!r} is defined.", suggest(name, self.knobs))
        return self.knobs[name]

    def values(self) -> dict[str, object]:
        """Every knob's value, in the order of definition."""
        return {name: knob.val for name, knob in self.knobs.items()}
