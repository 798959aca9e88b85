"""What the user says about how to read a model, beside its input shapes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.files import PathLike


@dataclass(frozen=True)
class Reading:
    """Which tensors are the outputs, a SavedModel's signature, and a Caffe model's structure."""

    output_names: tuple[str, ...] = ()
    signature: str | None = None
    prototxt: Path | None = None

    @classmethod
    def of(
        cls,
        model: object,
        output_names: str | Iterable[str] | None = None,
        signature: str | None = None,
        prototxt: PathLike | None = None,
    ) -> Self:
        """From the arguments of `import_model`, unless `model` brings its own."""
        if isinstance(model, Source):
            return cls(**vars(model.reading))
        several = isinstance(output_names, Iterable) and not isinstance(output_names, str)
        names = tuple(output_names or ()) if several or output_names is None else (output_names,)
        if not all(isinstance(name, str) for name in names) or (several and not names):
            raise Error(f"Cannot use {output_names!r} as output names.", "Give a list of names.")
        for name in (name for at, name in enumerate(names) if name in names[:at]):
            raise Error(f"The output {name!r} is named twice.", "Name each once.")
        return cls(tuple(map(str, names)), signature, None if prototxt is None else Path(prototxt))

    def check_outputs(self, known: Collection[str]) -> None:
        """Refuse an output name that is not among `known`."""
        for name in self.output_names:
            if name not in known:
                raise Error(f"The model has no tensor named {name!r}.", suggest(name, known))

    def flags(self) -> list[str]:
        """As the commands take it."""
        given = {
            "--output-names": ",".join(self.output_names),
            "--signature": self.signature,
            "--prototxt": self.prototxt,
        }
        return [word for flag, value in given.items() if value for word in (flag, str(value))]


class Source(str):
    """A command's model, whose `reading` goes wherever its name does, other processes included."""

    reading: Reading
