"""Workers of both kinds, the timing harness on them, and faults that are not a candidate's."""

import errno
import functools
import itertools
import os
import time

import psutil
import pytest
from support import tuning

from tvm_ext import Error, autotvm
from tvm_ext.autotvm import building
from tvm_ext.codegen import shared_library
from tvm_ext.records.record import ErrorNo
from tvm_ext.support import turns
from tvm_ext.support.errors import MissingToolError
from tvm_ext.support.workers import Died, Worker, run_all


@pytest.mark.parametrize("fresh", [False, True], ids=["forked", "fresh"])
def test_a_worker_lasts_keeps_a_generator_and_dies_by_its_alarm(fresh):
    def counting():
        yield from itertools.count(7)

    def refusing():
        raise Error("No.", "Mend it.")

    worker = Worker(fresh=fresh)
    pid = worker.call(os.getpid)
    assert pid != os.getpid()
    assert [worker.call(counting), worker.resume(), worker.resume()] == [7, 8, 9]
    assert worker.call(lambda: 1 // 0).reason.startswith("ZeroDivisionError")
    with pytest.raises(Error, match=r"No\.\nMend it\."):
        worker.call(refusing)
    assert worker.call(os.getpid, timeout=1e300) == pid
    assert worker.call(lambda: time.sleep(60), 0.05) == Died(True, "it took more than 0.05 s")
    assert not psutil.pid_exists(pid)


def test_each_job_has_a_fork_and_none_is_left():
    before = set(psutil.Process().children())
    jobs = [functools.partial(tuning.misbehave, "crash"), lambda: os._exit(3), lambda: "fine"]
    found = {at: result for at, result, _ in run_all(jobs, 2, 60)}
    assert found == {
        0: Died(False, "it crashed: Segmentation fault"),
        1: Died(False, "it crashed: status 3"),
        2: "fine",
    }
    abandoned = run_all([lambda: time.sleep(60), int], 2, 60)
    assert next(abandoned)[:2] == (1, 0)
    abandoned.close()
    assert set(psutil.Process().children()) == before


def test_turns_rotate_and_a_failed_contestant_drops_out():
    order = []

    def turn(name):
        order.append(name)
        return None if name == "b" and order.count("b") == 2 else float(len(order))

    times = turns.take([functools.partial(turn, name) for name in "abc"], 3)
    assert ("".join(order), times) == ("abcbcaca", [[1, 6, 8], [2], [3, 5, 7]])


def test_a_batch_fills_the_turn_up_to_its_limit():
    asked = []

    def batch(runs):
        asked.append(runs)
        return [0.01, 0.01, 5]

    assert [turns.of_batches(batch, 0.4, most)() for most in (None, 10)] == [0.01, 0.01]
    assert asked == [1, 40, 1, 10]


def complaining(words):
    """The task of a template that raises `words`, if there are any."""

    @autotvm.template("doubling")
    def doubling():
        if words:
            raise ValueError(words)
        return tuning.doubling(8)

    return autotvm.task.create("doubling", [])


@pytest.mark.parametrize("words", ["it needs a linker", os.strerror(errno.ENOSPC)])
def test_a_templates_own_words_do_not_stop_the_tuning(tmp_path, words):
    task = complaining(words)
    assert building.build(task, {}, tmp_path, ()).failure.error_no == ErrorNo.COMPILE_HOST


def test_a_missing_linker_or_a_full_disk_marks_no_candidate(tmp_path, monkeypatch):
    def full(*arguments):
        raise Error(f"Linking failed: ld: {os.strerror(errno.ENOSPC)}")

    task = complaining("")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingToolError):
        building.build(task, {}, tmp_path, ())
    monkeypatch.setattr(shared_library, "save", full)
    with pytest.raises(Error, match="Free some space"):
        building.build(task, {}, tmp_path, ())
