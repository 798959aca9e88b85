"""Pretrained transformers and a recurrent classifier, through ONNX and directly from PyTorch."""

import numpy as np
import pytest
from support.onnx_models import normal
from support.references import WHOLE_MODEL, assert_match

import tvm_ext

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class First(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, mask=None):
        return (self.inner(x) if mask is None else self.inner(x, attention_mask=mask))[0]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 16), nn.Linear(48, 3)
        self.lstm = nn.LSTM(16, 24, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0][:, -1])


def lstm():
    torch.manual_seed(0)
    return Classifier(), [np.random.default_rng(0).integers(0, 100, (2, 5))]


def vit():
    from transformers import ViTForImageClassification as Model

    return First(Model.from_pretrained("google/vit-base-patch16-224")), [normal(1, 3, 224, 224)]


def minilm():
    from transformers import AutoModel as Model

    tokens, mask = np.random.default_rng(0).integers(1000, 30000, (2, 24)), np.ones((2, 24), "i8")
    mask[1, 17:] = 0
    return First(Model.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")), [tokens, mask]


def whisper():
    from transformers import WhisperModel as Model

    return First(Model.from_pretrained("openai/whisper-tiny").encoder), [normal(1, 80, 3000) / 2]


WAYS = {
    "direct": None,
    "opset 17": {"dynamo": False, "opset_version": 17},
    "opset 23": {"dynamo": True, "opset_version": 23},
}


def _runs():
    for build in (lstm, vit, minilm, whisper):
        for way in WAYS:
            is_quick = build is lstm and way != "opset 23"
            yield pytest.param(build, way, marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("build", "way"), list(_runs()))
def test_model(tmp_path, build, way):
    module, inputs = build()
    source, options = module.eval(), {"example_inputs": inputs}
    if WAYS[way]:
        tensors, source, options = tuple(map(torch.from_numpy, inputs)), tmp_path / "m.onnx", {}
        with torch.no_grad():
            expected = module(*tensors).numpy()
            torch.onnx.export(module, tensors, source, **WAYS[way])
        assert_match(tvm_ext.compile(source).run(*inputs), [expected], WHOLE_MODEL)
    report = tvm_ext.check(source, inputs=inputs, **options)
    print(report)
    assert report, str(report)
