"""The server of the tutorial, under eight clients, while one of its models keeps being replaced."""

import contextlib
import http.client
import io
import itertools
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import graphs, relative_error, serving

import tvm_ext

TUTORIAL = Path(__file__).parents[2] / "tutorials" / "serve_over_http.py"
X = graphs.random(*serving.SHAPE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("factors")
    for factor in (2, 3, 5):
        tvm_ext.compile(serving.scaling(factor, ballast=2**17)).save(folder / f"{factor}.so")
    return folder


def post(port, name, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request("POST", f"/{name}", body)
        answer = link.getresponse()
        return answer.status, answer.read()


def factor_of(port, number):
    name, x = ("steady", "changing")[number % 2], X + np.float32(number % 97)
    np.save(body := io.BytesIO(), x)
    status, answer = post(port, name, body.getvalue())
    assert status == 200, answer
    out = np.load(io.BytesIO(answer))
    (factor,) = (each for each in (2, 3, 5) if relative_error(out, x * each) < 1e-4)
    return name, factor


@pytest.mark.parametrize(
    ("requests", "processes"),
    [(800, 2), *(pytest.param(20_000, count, marks=pytest.mark.full) for count in (1, 3))],
)
def test_soak(files, tmp_path, requests, processes):
    shutil.copyfile(files / "2.so", tmp_path / "steady.so")
    shutil.copyfile(files / "3.so", tmp_path / "changing.so")
    command = [sys.executable, TUTORIAL, tmp_path, "--port=0", f"--processes={processes}"]
    stop = threading.Event()

    def keep_replacing():
        for factor in itertools.cycle([5, 3]):
            shutil.copyfile(files / f"{factor}.so", tmp_path / "changing.so")
            if stop.wait(0.05):
                return

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        port, parent = int(server.stdout.readline().split()[-1]), psutil.Process(server.pid)
        family, clients = [parent, *parent.children()], stack.enter_context(ThreadPoolExecutor(9))
        stack.callback(stop.set)
        replacing, seen, threads, megabytes = clients.submit(keep_replacing), set(), [], []
        for _ in range(4):
            seen |= set(clients.map(lambda number: factor_of(port, number), range(requests // 4)))
            time.sleep(0.3)
            threads.append(max(each.num_threads() for each in family))
            megabytes.append(max(each.memory_info().rss for each in family) / 2**20)
        stop.set()
        replacing.result()
        assert len(family) == processes
        assert seen == {("steady", 2), ("changing", 3), ("changing", 5)}
        assert max(threads) == threads[0] and megabytes[-1] - megabytes[0] < 15

        def seconds():
            return sum(sum(each.cpu_times()[:2]) for each in family)

        before, idle = seconds(), 1 if requests < 1000 else 5
        time.sleep(idle)
        assert seconds() - before <= 0.01 * idle + 1e-6
        assert [post(port, name, b"text")[0] for name in ("steady", "../2")] == [400, 404]
