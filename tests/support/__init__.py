"""Helpers that several test files share."""

import os
from pathlib import Path

import numpy as np
import pytest


def relative_error(out, ref):
    """max |out - ref| / max |ref|, the measure that all accuracy bounds use."""
    out, ref = np.asarray(out, np.float64), np.asarray(ref, np.float64)
    assert out.shape == ref.shape
    return float(np.abs(out - ref).max() / max(np.abs(ref).max(), 1e-30))


def real_model(name):
    """The path of a third-party model; skips the test where they are not at hand."""
    folder = os.environ.get("TVM_EXT_TEST_MODELS")
    if not folder:
        pytest.skip("TVM_EXT_TEST_MODELS does not name a folder of real models")
    return Path(folder) / name
