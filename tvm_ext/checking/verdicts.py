"""The report of `tvm_ext.check`."""

from dataclasses import dataclass

from tvm_ext.accuracy.bounds import Verdict
from tvm_ext.support.tables import aligned


@dataclass(frozen=True)
class Difference:
    """The first tensor that differs: the model's node, and our layers that compute it."""

    node: str
    #: Each layer's name, with its implementation. A node without a strategy has none.
    layers: dict[str, str]
    verdict: Verdict
    #: Whether the reference has values there that float16 cannot hold.
    overflows: bool = False


@dataclass(frozen=True)
class Report:
    """What `tvm_ext.check` found. It is true if every output agrees."""

    reference: str
    outputs: tuple[Verdict, ...]
    first_difference: Difference | None
    seeded: bool

    @property
    def ok(self) -> bool:
        return all(verdict.ok for verdict in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("output", "error", "bound", "measure", "")]
        for each in self.outputs:
            figures = f"{each.error:.2g}", f"{each.bound:.2g}"
            rows.append((repr(each.name), *figures, each.measure, "ok" if each.ok else "DIFFERS"))
        inputs = "seeded" if self.seeded else "the given"
        verdict = "OK: the model agrees with" if self.ok else "MISMATCH: the model differs from"
        lines = [*aligned(rows), "", f"{verdict} {self.reference} on {inputs} inputs."]
        if first := self.first_difference:
            layers = ", ".join(f"{name} ({kind})" for name, kind in first.layers.items())
            place = f"{layers}, at {first.node}" if layers else first.node
            lines.append(f"The first layer that differs: {place}, by {first.verdict.error:.2g}.")
            if first.overflows:
                pins = " ".join(f"--pin {name}=float32" for name in first.layers)
                lines.append(f"Its values overflow float16. Keep it in float32: {pins}")
        elif not self.ok:
            lines.append("No layer differs when each one's result is kept: suspect their fusion.")
        return "\n".join(lines)
