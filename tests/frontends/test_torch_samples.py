"""PyTorch's own samples of its operators: each is right, or is refused."""

import random

import pytest

torch = pytest.importorskip("torch")
from support import op_samples  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = sorted(op_samples.operators())
# Refusing any sample of these would be a loss.
ALWAYS = [
    "__getitem__",
    "add",
    "cumsum",
    "div.floor_rounding",
    "index_put",
    "max.reduction_with_dim",
]
ALWAYS += [
    "native_layer_norm",
    "nn.functional.grid_sample",
    "nn.functional.group_norm",
    "nn.functional.linear",
    "matmul",
    "scatter",
    "sum",
]


@pytest.mark.parametrize("name", [*ALWAYS, *random.Random(0).sample(NAMES, 12)])
def test_a_share_of_the_samples(name):
    outcomes = [op_samples.sweep(name, dtype, most=4) for dtype in op_samples.DTYPES]
    assert [each for outcome in outcomes for each in outcome.wrong] == []
    if name in ALWAYS:
        assert outcomes[0].right == 4
        assert [each for outcome in outcomes for each in outcome.refusals] == []


@pytest.mark.full
@pytest.mark.parametrize("dtype", op_samples.DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_all_the_samples(name, dtype, record_property):
    outcome = op_samples.sweep(name, dtype)
    record_property("right", outcome.right)
    record_property("refused", len(outcome.refusals))
    assert outcome.wrong == []


def test_the_sweep_can_fail(monkeypatch):
    from tvm_ext.frontends.torch import ops as torch_ops

    monkeypatch.setitem(torch_ops.RULES, "cos", torch_ops.RULES["sin"])
    assert op_samples.sweep("cos", torch.float32, most=2).wrong
