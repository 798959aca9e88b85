import pytest
from support import tuning

from tvm_ext.autotvm import templates


@pytest.fixture
def model(tmp_path):
    return tuning.write_model(tmp_path / "net.onnx")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture(autouse=True)
def own_templates(monkeypatch):
    """Templates that the test defines are forgotten afterwards, and no shipped record applies."""
    monkeypatch.setattr(templates, "registered", {})
    monkeypatch.setenv("TVM_EXT_RECORDS", "none")
