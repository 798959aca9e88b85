"""Targets, presets and users' descriptions of their CPUs."""

import pytest
from support.graphs import conv, module
from tvm.target import Target

import tvm_ext
from tvm_ext import targets
from tvm_ext.hardware import probe
from tvm_ext.hardware.cpus import PRESETS, Cpu

CLEAN = 'cores = 2\nvector_width = 128\nregisters = 32\nl1 = "32k"\nl2 = "1m"\n'
EXPECTED = Cpu("mine", "aarch64", "generic", 2, 4, 32, 32 * 1024, 1024 * 1024)


def described(tmp_path, contents):
    path = tmp_path / "mine.toml"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return targets.hardware(tvm_ext.target(path))


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_tvms_own_copying(name):
    assert targets.hardware(Target(str(tvm_ext.target(name)))) == PRESETS[name]


@pytest.mark.parametrize(
    ("spec", "lanes", "registers"),
    [
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu"}, 4, 16),
        ('{"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}', 8, 16),
        ("aws/cpu/c5.large", 16, 32),
        ("raspberry-pi/4b-aarch64", 4, 32),
    ],
)
def test_tvms_targets_imply_a_description(spec, lanes, registers):
    cpu = targets.hardware(tvm_ext.target(spec))
    assert (cpu.lanes, cpu.registers) == (lanes, registers)


def test_host_drops_extensions_that_a_hypervisor_hides(monkeypatch):
    monkeypatch.setattr(probe, "host_cpuinfo", lambda: "flags : pni ssse3 sse4_1 sse4_2 popcnt\n")
    host = tvm_ext.target("host")
    assert targets.hardware(host).lanes == 4
    assert set(targets.required_features(host)) <= probe.flags(probe.host_cpuinfo())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("raspbery-pi-4", "Did you mean raspberry-pi-4"),
        ("llvm -mcpu=haswell", "no longer parses"),
        ({"kind": "llvm", "mcpu": "haswel"}, "Did you mean haswell"),
        ({"kind": "llvm", "colour": "red"}, "colour"),
        ({"kind": "llvm", "mtriple": "aarch46-linux-gnu"}, "Did you mean aarch64"),
        ("{kind", "not valid JSON"),
        ("absent.toml", "No such file"),
        pytest.param('{"kind":' + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(f'{{"kind":"llvm","num-cores":{"9" * 5000}}}', "too many digits", id="long"),
        (f'{{"kind": "llvm", "num-cores": {10**30}}}', "refuses"),
        (f'{{"kind": "llvm", "num-cores": {10**15}}}', "from 1 to 4096"),
    ],
)
def test_unknown_targets(spec, message):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.target(spec)


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN,
        "format = 1\n" + CLEAN,
        'format = "1"\n' + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r").replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("vector_width = 128", 'Vector-Width = "128-bit"').replace('"1m"', "1.0 MiB"),
        CLEAN.replace(" = ", "\t=   ").replace("\n", "  # a note\n\n  "),
        CLEAN.replace('"32k"', '" 32 KiB "').replace('"1m"', "1048576"),
        CLEAN.replace('l1 = "32k"', "L1 = 32 KB").replace("128", '"16 bytes"'),
    ],
)
def test_a_description_as_people_type_it(tmp_path, contents):
    assert described(tmp_path, contents) == EXPECTED


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN.replace("registers", "registres"), "Did you mean registers"),
        (CLEAN.replace("32k", "32 KiBs"), "unknown unit 'KiBs'"),
        (CLEAN.replace('"32k"', "32"), "bare number is bytes"),
        (CLEAN.replace("cores = 2\n", ""), "no value for cores"),
        (CLEAN.replace("cores = 2", "cores = 0"), "cores is 0"),
        (CLEAN.replace("128", "256"), "aarch64 does not have"),
        (CLEAN + 'L1 = "64k"', "twice"),
        (CLEAN + "format = 2", "Upgrade"),
        (CLEAN + 'mcpu = "cortex-a722"', "cortex-a72"),
        (CLEAN + "l3 :", "line 6"),
        pytest.param(CLEAN + "name = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param(CLEAN + "name" + ".a" * 2000 + " = 1", "nested too deeply", id="dotted"),
        pytest.param(CLEAN.replace("= 2", "= " + "9" * 5000), "too many digits", id="long"),
        pytest.param(CLEAN.replace("= 2", "= 0x" + "9" * 5000), "too many digits", id="hex"),
        pytest.param(CLEAN.replace("32k", "9" * 5000 + "k"), "not a whole number", id="quoted"),
    ],
)
def test_a_faulty_description(tmp_path, contents, message):
    with pytest.raises(tvm_ext.Error, match=message):
        described(tmp_path, contents)


def test_a_description_changes_the_tiles_and_explain_shows_it(tmp_path):
    mod, texts = module(lambda x: conv(x, 64, 64, 1), x=(1, 64, 28, 28)), []
    for registers in (32, 12):
        cpu = described(tmp_path, CLEAN.replace("= 32\n", f"= {registers}\n"))
        texts.append(tvm_ext.compile(mod, cpu).explain())
        assert f"{registers} registers" in texts[-1]
    assert len({text.split("tile=")[1].split()[0] for text in texts}) == 2


def test_a_board_is_described_by_its_big_core():
    cpuinfo = "Features : fp asimd\nCPU part : 0xd03\nCPU part : 0xd08\n"
    assert probe.cpu_from_facts("aarch64", cpuinfo, 6, None, None).mcpu == "cortex-a72"


def test_hyperthreads_and_quotas_are_not_counted(tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(probe, "SYSFS", tmp_path)
    monkeypatch.setattr(probe, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(probe, "allowed_cpus", lambda: [0, 1, 4, 5, 6])
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert probe.thread_count() == 3
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    assert probe.thread_count() == 2
    monkeypatch.setenv("TVM_NUM_THREADS", "many")
    with pytest.raises(tvm_ext.Error, match="TVM_NUM_THREADS"):
        probe.thread_count()


@pytest.mark.parametrize("written", ['["dotprod", "i8mm"]', '"asimddp, I8MM"'])
def test_features_in_a_file_reach_llvm(written, tmp_path):
    path = tmp_path / "chip.toml"
    sizes = 'cores = 2\nvector_width = 128\nregisters = 32\nl1 = "32k"\nl2 = "1m"\n'
    path.write_text(f"{sizes}features = {written}")
    assert {"asimddp", "i8mm"} <= set(targets.required_features(tvm_ext.target(path)))
    path.write_text(f'{sizes}features = ["dotprd"]')
    with pytest.raises(tvm_ext.Error, match=r"(?s)unknown feature 'dotprd'.*dotprod"):
        tvm_ext.target(path)


def test_rates_in_a_file_reach_the_target(tmp_path):
    (path := tmp_path / "chip.toml").write_text(f"{CLEAN}fma_ports = 1\nMemory-Bandwidth = 3")
    cpu = targets.hardware(tvm_ext.target(path))
    assert (cpu.fma_ports, cpu.l3_bandwidth, cpu.memory_bandwidth) == (1, 0, 3)
    path.write_text(f"{CLEAN}l3_bandwidth = 0")
    with pytest.raises(tvm_ext.Error, match="l3_bandwidth is 0, not a whole number from 1 to 256"):
        tvm_ext.target(path)


def test_features_are_those_that_llvm_may_use():
    hidden = {**tvm_ext.target("cortex-a76").export(), "mattr": ["+neon", "-dotprod"]}
    assert targets.cpu(tvm_ext.target(hidden)).features == ("fullfp16",)
    assert "avx512vnni" in targets.cpu(tvm_ext.target("aws/cpu/c5.12xlarge")).features
