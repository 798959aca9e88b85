"""The kernels in every precision on an NVIDIA GPU, older GPUs' cores included."""

import pytest
import tvm
from support import sweep, trials

import tvm_ext
from tvm_ext import targets

pytestmark = pytest.mark.skipif(not tvm.cuda().exist, reason="no NVIDIA GPU")
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 8))]
KINDS = [*sweep.KINDS, sweep.large_pool, *sweep.SEQUENCES]


def drawn(precision, seed, kinds=KINDS):
    target = tvm_ext.target("cuda", precision=precision)
    dtype = "float16" if precision == "float16" else "float32"
    return trials.drawn(
        kinds, target, seed, dtype, lambda it: it.is_reduced == (precision == "tf32"), 8
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", ["float32", "tf32", "float16"])
def test_the_sweep(precision, seed):
    trials.check_all(drawn(precision, seed), tvm.cuda())


@pytest.mark.parametrize("seed", SEEDS[1::2])
@pytest.mark.parametrize("capability", [70, 75, 80])
def test_the_templates_for_older_devices(capability, seed):
    """They are compiled for this device, which still has the older ones' instructions."""
    older = tvm_ext.target({"kind": "cuda", "arch": f"sm_{capability}"}, precision="float16")
    here = tvm_ext.target("cuda")
    if targets.gpu(here).capability < capability:
        pytest.skip("this device is older")
    found = trials.drawn(KINDS, older, seed, "float16", lambda it: not it.widens, 8)
    for trial in found:
        trial.target = here
    trials.check_all(found, tvm.cuda())


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("precision", ["float32", "tf32", "float16"])
def test_the_sweep_is_clean_under_the_sanitizer(tool, precision):
    trials.sanitize(tool, f"{__file__}::test_the_sweep[{precision}-1]")
