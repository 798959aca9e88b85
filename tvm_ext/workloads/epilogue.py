"""The elementwise steps that can follow a convolution or a dense layer within one kernel."""

from dataclasses import dataclass

#: Steps that take a vector with one value for each output channel.
CHANNEL_STEPS = frozenset({"bias", "scale", "prelu"})
#: Steps that take a tensor shaped like the output.
TENSOR_STEPS = frozenset({"residual"})
ACTIVATIONS = frozenset({"relu", "clip", "leaky_relu", "sigmoid", "silu", "hard_swish"})
ALL_STEPS = CHANNEL_STEPS | TENSOR_STEPS | ACTIVATIONS


@dataclass(frozen=True)
class Step:
    """One step. `params` is (low, high) for "clip" and (slope,) for "leaky_relu"."""

    kind: str
    params: tuple[float, ...] = ()

    @property
    def takes_operand(self) -> bool:
        """Whether the step reads a tensor of its own."""
        return self.kind not in ACTIVATIONS


Epilogue = tuple[Step, ...]


def describe(epilogue: Epilogue) -> str:
    """The steps as a suffix for a workload's description."""
    return "".join(f" +{step.kind}" for step in epilogue)
