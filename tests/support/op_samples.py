"""PyTorch's own samples of its operators (OpInfo), run through `tvm_ext.compile`."""

import functools
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tvm_ext
from support.references import ONE_OPERATOR

DTYPES = (torch.float32, torch.int32)
# Their results are whatever was in memory, or are no tensors.
_UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "jiterator", "torch.ops")
# Of equal values, any may be named by the index in the second output.
_ANY_INDEX = ("topk", "sort")


@functools.cache
def operators():
    """Each `OpInfo` by its full name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db if not info.name.startswith(_UNDEFINED)}


class _Calls(torch.nn.Module):
    """Calls the operator once for each sample. Every tensor in a sample is an input."""

    def __init__(self, info, samples):
        super().__init__()
        self.info = info
        self.leaves, self.spec = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.places = [at for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]

    def inputs(self):
        return tuple(self.leaves[at].detach().clone().contiguous() for at in self.places)

    def forward(self, *tensors):
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(at, leaf) for at, leaf in enumerate(self.leaves)]
        calls = pytree.tree_unflatten(leaves, self.spec)
        return [pytree.tree_leaves(self.info.op(x, *args, **kwargs)) for x, args, kwargs in calls]


@dataclass
class Outcome:
    right: int = 0
    refusals: list = field(default_factory=list)
    wrong: list = field(default_factory=list)


def _difference(out, ref, scale):
    """What is wrong with one output, or nothing."""
    if (out.shape, out.dtype) != (ref.shape, ref.dtype):
        return f"{out.dtype}{list(out.shape)} for {ref.dtype}{list(ref.shape)}"
    bound = 0.0
    if ref.dtype.kind == "f":
        # A result may be a small difference of its inputs, whose rounding then sets the scale.
        largest = max(np.abs(ref[np.isfinite(ref)]).max(initial=0), scale)
        bound = largest * (2e-3 if ref.dtype == np.float16 else ONE_OPERATOR)
    close = (
        np.isclose(out, ref, 0, bound, equal_nan=True)
        if bound
        else (out == ref) | ((out != out) & (ref != ref))
    )
    return "" if close.all() else f"{out[~close][:4]} for {ref[~close][:4]}"


def _try(info, samples, target, outcome):
    module = _Calls(info, samples).eval()
    expected, inputs = module(*module.inputs()), module.inputs()
    try:
        model = tvm_ext.compile(module, target, example_inputs=module.inputs())
        outputs = iter(model.run(*(x.numpy() for x in inputs)))
    except tvm_ext.Error as error:
        # One sample's refusal must not hide the others, unless it is the operator's own.
        if len(samples) == 1 or ("unsupported operators" in str(error) and len(samples) <= 4):
            outcome.refusals += [str(error)] * len(samples)
            return
        for half in (samples[: len(samples) // 2], samples[len(samples) // 2 :]):
            _try(info, half, target, outcome)
        return
    for sample, references in zip(samples, expected, strict=True):
        sizes = [x.abs().max().item() for x in pytree.tree_leaves(sample.input) if _is_real(x)]
        scale = min(max(sizes, default=0), 1)
        faults = [
            _difference(
                next(outputs),
                np.asarray(ref.detach().numpy() if isinstance(ref, torch.Tensor) else ref),
                scale,
            )
            for ref in references
            if ref is not None
        ]
        if (
            info.name in _ANY_INDEX
            and not sample.kwargs.get("stable")
            and not _is_real(sample.input)
        ):
            faults = faults[:1]
        outcome.wrong += [f"{fault} on {sample.summary()}" for fault in faults if fault]
        outcome.right += not any(faults)


def _is_real(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 0


def _runs(info, sample):
    """Whether PyTorch itself takes the sample, and it has only dense real tensors."""
    module = _Calls(info, [sample])
    if any(
        x.layout != torch.strided or x.is_complex()
        for x in map(module.leaves.__getitem__, module.places)
    ):
        return False
    try:
        results = module(*module.inputs())[0]
    except (RuntimeError, ValueError, TypeError):
        return False
    return all(
        not isinstance(x, torch.Tensor) or (x.layout == torch.strided and x.dtype != torch.bfloat16)
        for x in results
    )


def sweep(name, dtype, most=None, target="host"):
    """What becomes of an operator's samples, or of a seeded `most` of them."""
    info, outcome = operators()[name], Outcome()
    if dtype not in info.supported_dtypes("cpu"):
        return outcome
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = [each for each in info.sample_inputs("cpu", dtype) if _runs(info, each)]
        samples = random.Random(0).sample(samples, min(len(samples), most or len(samples)))
        for start in range(0, len(samples), 16):
            _try(info, samples[start : start + 16], target, outcome)
    return outcome
