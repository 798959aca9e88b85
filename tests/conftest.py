import os

import pytest

# Test processes share the cores, so an idle worker thread should sleep at once.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "100")


@pytest.fixture
def own_strategies(monkeypatch):
    """Strategies and workloads that the test registers are forgotten afterwards."""
    from tvm_ext.kernels import registry
    from tvm_ext.workloads import base

    monkeypatch.setattr(base, "_registered", list(base._registered))
    monkeypatch.setattr(registry, "_strategies", list(registry._strategies))


@pytest.fixture
def fresh_notices(monkeypatch):
    """Notices that are given once are given again."""
    from tvm_ext.support import errors

    monkeypatch.setattr(errors, "_given", set())
