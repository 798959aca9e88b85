"""The log's format, and what happens to a log in the real world."""

import errno
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import tuning

import tvm_ext
from tvm_ext import autotvm
from tvm_ext.records import log as logs
from tvm_ext.records import record

SAMPLE = Path(__file__).parents[1] / "data/tuning_log_format_1.jsonl"
TEXT = SAMPLE.read_text()
LINES = TEXT.splitlines()
RECORDS = logs.read(SAMPLE)


def test_the_stored_sample_is_read_and_written_alike():
    default, wrong, retimed = RECORDS
    assert default.key.machine == record.machine(tvm_ext.target("cortex-a72"))
    assert (default.knobs, default.seconds) == ({"rows": [16, 4], "unroll": True}, 0.002)
    assert (wrong.error_no, wrong.seconds) == (record.ErrorNo.WRONG_ANSWER, math.inf)
    assert retimed.rematch == ("relu.mine", 0.002, 0.8)
    assert logs.text(RECORDS) == TEXT


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "\n  \n" + TEXT.replace("\n", "\n\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r") + LINES[0][:200],
        TEXT.rstrip(),
        TEXT + LINES[0][:5],
        TEXT + LINES[0][:-1],
        TEXT + LINES[0][:200] + "\n",
        TEXT + LINES[0][:200] + "\0" * 50,
        "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in LINES),
    ],
    ids=[
        *("windows", "blanks", "cr", "cr-torn", "no-end"),
        *("torn-early", "torn-late", "torn", "zeros", "reordered"),
    ],
)
def test_harmless_damage_is_read_through_and_appended_to(log, text):
    log.write_bytes(text.encode())
    assert logs.read(log) == RECORDS
    logs.append(log, RECORDS[:1])
    assert logs.read(log) == [*RECORDS, RECORDS[0]]


@pytest.mark.parametrize(
    "line",
    [
        LINES[0][:300],
        "[1, 2]",
        "__import__('os').abort()",
        "[" * 100_000,
        LINES[0].replace("0.003", "-1"),
        LINES[0].replace("0.003", "NaN"),
        LINES[0].replace("0.003", '"fast"'),
        LINES[0].replace("0.003, 0.001, 0.002", ""),
        LINES[0].replace('"entity"', '"knobs"'),
        LINES[2].replace("0.8", "0"),
    ],
    ids=range(10),
)
def test_other_damage_is_reported_with_its_line(log, line):
    log.write_text(f"{LINES[0]}\n\n{line}\n{TEXT}")
    with pytest.raises(tvm_ext.Error, match="line 3, is not a tuning record"):
        autotvm.apply_history_best(log)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        *((TEXT.encode(each), "is UTF-16") for each in ("utf-16", "utf-16-le", "utf-16-be")),
        (f"\r\n{TEXT}".encode("utf-16"), "is UTF-16"),
        ("".join(LINES).encode(), "not JSON"),
        (f"{TEXT}{LINES[0][:-1]},}}".encode(), "line 4, .* not JSON"),
        (LINES[0].replace("0.003", "9" * 5000).encode(), "too many digits"),
        (LINES[0].replace("0.003", "9" * 400).encode(), "not a positive number"),
        (LINES[0].replace("0.003", "[" * 100_000).encode(), "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_log_that_cannot_be_read_says_why(log, contents, cause):
    log.write_bytes(contents)
    with pytest.raises(tvm_ext.Error, match=cause):
        logs.read(log)


def test_logs_of_other_versions_are_recognised(log):
    old = {
        "input": ["llvm -mcpu=core-avx2", "conv2d_NCHWc.x86", [], {}],
        "config": {"index": 3, "code_hash": None, "entity": [["tile_ic", "sp", [-1, 8]]]},
        "result": [[0.001], 0, 1.0, 1600000000.0],
        "version": 0.2,
        "tvm_version": "0.14.0",
    }
    for data in (old, {"i": old["input"], "r": old["result"], "v": 0.1}):
        log.write_text(f"# a comment\n{json.dumps(data)}\n")
        with pytest.raises(tvm_ext.Error, match=r"line 2, .* TVM 0.19 or earlier.*TE schedules"):
            logs.read(log)
    log.write_text(TEXT.replace("tvm_ext/1", "tvm_ext/2"))
    with pytest.raises(tvm_ext.Error, match="Upgrade"):
        logs.read(log)


def test_a_full_disk_leaves_the_log_whole(log, monkeypatch):
    log.write_text(TEXT)
    write, room = os.write, [100]

    def until_full(descriptor, data):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: room.pop()])

    with monkeypatch.context() as patch, pytest.raises(tvm_ext.Error, match="No space left"):
        patch.setattr(os, "write", until_full)
        logs.append(log, RECORDS)
    assert log.read_text() == TEXT


def test_writers_share_a_log_even_while_it_is_rewritten(log):
    log.touch()

    def write(writer):
        for number in range(40):
            logs.append(log, [RECORDS[0]._replace(position=100 * writer + number)])
            if writer == 0 and number % 8 == 0:
                autotvm.record.merge(log, log)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    expected = [100 * writer + number for writer in range(3) for number in range(40)]
    assert sorted(each.position for each in logs.read(log)) == expected


def test_logs_merge_and_are_cut_to_their_best(tmp_path, log, capsys):
    faster = RECORDS[0]._replace(costs=[1e-4], position=7, is_default=False)
    logs.append(other := tmp_path / "other.jsonl", [RECORDS[0], faster])
    assert tuning.command(capsys, "records", SAMPLE, other, "-o", log)[0] == 0
    assert logs.read(log) == [*RECORDS, faster]
    assert autotvm.record.pick_best(log, log) == 2
    assert logs.read(log) == [faster, RECORDS[2]]


def test_a_file_that_is_no_log_is_never_written_to(model, capsys):
    before = model.read_bytes()
    for arguments in (["tune", "espcn"], ["records", SAMPLE]):
        status, _, errors = tuning.command(capsys, *arguments, "-o", model)
        assert status == 1
        assert "not a tuning record" in errors
    assert model.read_bytes() == before
