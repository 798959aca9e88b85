"""The options that a target carries, and the targets that users have stored as text."""

import json
from dataclasses import asdict

import pytest
from tvm.target import Target

import tvm_ext
from tvm_ext import autotvm, targets
from tvm_ext.hardware import cpus, gpus
from tvm_ext.records import record
from tvm_ext.targets.options import Options, Placement

A72, MALI = cpus.PRESETS["cortex-a72"], gpus.PRESETS["mali"]
SM_90 = gpus.native("cuda", "sm_90")
ARM = {"kind": "llvm", "mcpu": "cortex-a72", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}
CUDA = {"kind": "cuda", "arch": "sm_90", "libs": ["cudnn"]}


def stored(config, keys, **facts):
    """As release cb4f470 prints a target."""
    return {**config, "keys": keys, "model": "tvm_ext/1:" + json.dumps(facts)}


BESIDE = {"host": stored(ARM, ["arm_cpu", "cpu"], cpu=asdict(A72), winograd=True)}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            stored(ARM, ["arm_cpu", "cpu", "emulated"], cpu=asdict(A72), winograd=False),
            Options(cpu=A72, winograd=False, emulated=True),
        ),
        (
            stored(CUDA | BESIDE, ["cuda", "gpu", "tf32"], gpu=asdict(SM_90), winograd=True),
            Options(gpu=SM_90, precision="tf32"),
        ),
        (
            stored(
                {"kind": "opencl"} | BESIDE,
                ["opencl", "gpu"],
                gpu=asdict(MALI),
                placement={"device": 1, "on_host": ["resize"], "strict": True},
                winograd=True,
            ),
            Options(gpu=MALI, placement=Placement(1, ("resize",), True)),
        ),
    ],
)
def test_a_stored_target_means_the_same(config, expected):
    remade = tvm_ext.target(json.dumps(config))
    assert not {"tf32", "emulated"} & set(map(str, remade.keys))
    for target in (Target(config), remade, Target(str(remade))):
        assert Options.of(target) == expected
        assert json.loads(record.machine(target))["emulated"] == expected.emulated


def test_one_option_changes_and_the_others_stay():
    listed = {**CUDA, **BESIDE, "keys": ["cuda", "gpu", "tf32"]}
    target = autotvm.emulated(tvm_ext.target(listed, winograd=False, on_host="relu"))
    assert Options.of(tvm_ext.target(target, tf32=False)) == Options(
        gpu=SM_90, placement=Placement(on_host=("relu",)), winograd=False, emulated=True
    )


@pytest.mark.parametrize(
    "facts",
    [
        "{",
        "[]",
        "[" * 100_000,
        '{"precision": "int2"}',
        '{"cpu": {}}',
        '{"placement": 1}',
        json.dumps({"cpu": asdict(A72) | {"cores": "4"}}),
        json.dumps({"cpu": asdict(A72) | {"cores": 10**30}}),
    ],
    ids=range(8),
)
def test_damaged_options(facts):
    with pytest.raises(tvm_ext.Error, match="damaged"):
        tvm_ext.target({**ARM, "model": f"tvm_ext/1:{facts}"})


def test_the_typed_descriptions():
    target = tvm_ext.target("mali", host="cortex-a72")
    assert (targets.gpu(target), targets.cpu(target.host)) == (MALI, A72)
