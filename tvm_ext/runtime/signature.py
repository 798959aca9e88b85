"""A model's inputs and outputs, and the checking of the arrays that a user passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.named_sizes import Named, Rule

if TYPE_CHECKING:
    from tvm import relax

#: What a user may pass for a tensor: anything that NumPy makes an array of, or that has `numpy()`.
Given: TypeAlias = Any

_DLPACK_CUDA = 2
INPUT_NAMES = "tvm_ext.input_names"
OUTPUT_NAMES = "tvm_ext.output_names"


def is_on_cuda(given: Given) -> bool:
    """Whether it is another library's tensor on a CUDA device. TVM's own are copied, as arrays."""
    is_foreign = hasattr(given, "__dlpack_device__") and not type(given).__module__.startswith(
        "tvm"
    )
    return is_foreign and given.__dlpack_device__()[0] == _DLPACK_CUDA


@dataclass(frozen=True)
class Port:
    """An input or an output. A size that is only known at run time is given by its name."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {_text(self.shape)}"

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) and n >= 0 for n in self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape, which must be known."""
        if not self.is_fixed:
            raise Error(f"The shape of {self.name!r} is not fixed.")
        return tuple(map(int, self.shape or ()))

    @property
    def numpy_dtype(self) -> np.dtype:
        if self.dtype not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and its like)
        return np.dtype(self.dtype)

    def accept(self, given: Given) -> np.ndarray:
        """`given` as a contiguous array of this port's dtype, if no meaning is lost."""
        try:
            array = np.asarray(given.numpy() if hasattr(given, "numpy") else given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Error(f"The input {self.name!r} is not an array: {error}") from None
        self.check_shape(array.shape)
        wanted = self.numpy_dtype
        if array.dtype != wanted:
            integers = array.dtype.kind in "iu" and wanted.kind in "iu"
            fits = integers and np.array_equal(array.astype(wanted), array)
            if not fits and not array.dtype.kind == wanted.kind == "f":
                raise Error(
                    f"The input {self.name!r} is {array.dtype}, but the model takes {self.dtype}.",
                    f"Scale it as the model expects, and convert it with .astype('{self.dtype}').",
                )
        return np.asarray(array, wanted, order="C")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is None or shape == self.shape:
            return
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in pairs):
            return
        remedy = "Reshape it, or compile the model for this shape (shapes= or --input-shapes)."
        if (1, *shape) == self.shape:
            remedy = "Add the batch axis: x[None]."
        elif sorted(map(str, shape)) == sorted(map(str, self.shape)):
            remedy = "Transpose it: its axes are in another order."
        raise Error(
            f"The input {self.name!r} has the shape {_text(shape)}, "
            f"but the model takes {_text(self.shape)}.",
            remedy,
        )


def _text(shape: Sequence[int | str] | None) -> str:
    return "of any shape" if shape is None else f"[{', '.join(map(str, shape))}]"


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of a model, in order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    #: The named sizes and, once the model is compiled, what they must meet.
    sizes: tuple[Named, ...] = ()
    rules: tuple[Rule, ...] = ()

    @classmethod
    def of(cls, main: "relax.Function") -> "Signature":
        """The signature of a Relax function, under the names that its importer recorded."""
        from tvm import relax

        from tvm_ext.support import size_rules
        from tvm_ext.support.relax_utils import tensor_types

        if not all(isinstance(param.ty, relax.TensorType) for param in main.params):
            raise Error("Every parameter of main must be a tensor.", "Use tvm.compile for others.")
        results = tensor_types(main.ret_ty)
        inputs = _names(main, INPUT_NAMES, [param.name for param in main.params])
        outputs = _names(main, OUTPUT_NAMES, [f"output_{index}" for index in range(len(results))])
        with size_rules.within(rules := size_rules.Rules.of(main)):
            return cls(
                tuple(_port(name, it.ty) for name, it in zip(inputs, main.params, strict=True)),
                tuple(map(_result, outputs, results)),
                tuple(rules.names.values()) if rules else (),
            )

    def sizes_in(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The value of each of `sizes`, in order, given the shapes of the inputs."""
        found: dict[str, tuple[int, str]] = {}
        for port, shape in zip(self.inputs, shapes, strict=True):
            for name, size in zip(port.shape or (), shape, strict=True):
                if isinstance(name, str) and found.setdefault(name, (size, port.name))[0] != size:
                    raise Error(
                        f"The size {name} is {found[name][0]} in the input {found[name][1]!r}, "
                        f"but {size} in {port.name!r}.",
                        "Give it one value, or compile the model with two names.",
                    )
        return {each.name: found[each.name][0] for each in self.sizes}

    def typical_inputs(self) -> list[Port]:
        """The inputs, with each named size at its typical value."""
        usual: dict[int | str, int | None] = {each.name: each.typical for each in self.sizes}
        return [
            replace(port, shape=port.shape and tuple(usual.get(x) or x for x in port.shape))
            for port in self.inputs
        ]

    def bind(self, args: Sequence[Given], kwargs: Mapping[str, Given]) -> list[np.ndarray]:
        """`ordered`, as arrays."""
        return list(map(Port.accept, self.inputs, self.ordered(args, kwargs)))

    def ordered(self, args: Sequence[Given], kwargs: Mapping[str, Given]) -> list[Given]:
        """The inputs in order, given by position, by name, or as one mapping of names."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self.ordered((), {**args[0], **kwargs})
        names = [port.name for port in self.inputs]
        if len(args) > len(names):
            raise Error(f"{len(args)} inputs were given.", f"The model takes {self._listed()}.")
        given = dict(zip(names, args, strict=False))
        for name, value in kwargs.items():
            if name not in names:
                raise Error(f"The model has no input {name!r}.", suggest(str(name), names))
            if name in given:
                raise Error(f"The input {name!r} was given both by position and by name.")
            given[name] = value
        if missing := [repr(name) for name in names if name not in given]:
            raise Error(f"No value for {', '.join(missing)}.", f"The model takes {self._listed()}.")
        return [given[name] for name in names]

    def _listed(self) -> str:
        return "; ".join(map(str, self.inputs)) or "no input"


def _names(main: "relax.Function", attr: str, defaults: list[str]) -> list[str]:
    recorded = [str(name) for name in main.attrs.get(attr, [])]
    return recorded if len(recorded) == len(defaults) else defaults


def _result(name: str, ty: "relax.Type") -> Port:
    """A size that follows from named ones is given by its formula."""
    from tvm_ext.support.relax_utils import static_shape

    if (shape := static_shape(ty)) is None:
        return _port(name, ty)
    return Port(name, tuple(x if isinstance(x, int) else str(x) for x in shape), str(ty.dtype))


def _port(name: str, ty: "relax.Type") -> Port:
    sizes = getattr(getattr(ty, "shape", None), "values", None)
    shape = (
        None
        if sizes is None
        else tuple(getattr(size, "value", getattr(size, "name", str(size))) for size in sizes)
    )
    return Port(name, shape, str(getattr(ty, "dtype", "")))
