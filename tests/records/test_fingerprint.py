"""What counts as a change to a template."""

import itertools
import subprocess
import sys
import sysconfig

import pytest

import tvm_ext
from tvm_ext.kernels import registry
from tvm_ext.records.fingerprint import fingerprint
from tvm_ext.support.plugins import import_plugins
from tvm_ext.workloads import Conv2D

SOURCE = '''
import functools
WIDTHS = [4, 8]
trials = 10
calls = []

class Tile:
    def rows(self):
        return 3

@functools.cache
def helper(size):
    """Half of it."""
    return size // 2  # rounds down

def unused():
    return 1

def compute(size, unroll=2):
    calls.append(size)
    return [helper(width) * Tile().rows() for width in WIDTHS]
'''
_numbers = itertools.count()


def hashed(folder, source):
    path = folder / f"template_{next(_numbers)}.py"
    path.write_text(source)
    import_plugins([str(path)])
    return fingerprint(sys.modules.pop(path.stem).compute)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("# rounds down", "\n    # another remark", False),
        ("Half of it.", "One half.", False),
        ("helper(size):", "helper(\n    size: int,\n) -> int:", False),
        ("trials = 10", "trials = 99", False),
        ("calls = []", "calls = [1]", False),
        ("return 1", "return 2", False),
        ("size // 2", "size // 4", True),
        ("[4, 8]", "[4, 16]", True),
        ("return 3", "return 4", True),
        ("unroll=2", "unroll=4", True),
    ],
)
def test_only_code_that_the_template_reaches_counts(tmp_path, old, new, matters):
    assert old in SOURCE
    assert (hashed(tmp_path, SOURCE) != hashed(tmp_path, SOURCE.replace(old, new))) == matters


def test_code_without_a_source_is_told_apart():
    one, same, other = (eval(f"lambda x: x + {number}") for number in (1, 1, 2))
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)


def builtin_hashes():
    conv = Conv2D((1, 4, 8, 8), 16, (3, 3))
    found = registry.implementations(conv, tvm_ext.target("host"))
    return [fingerprint(each.compute, each.schedule, each.pack) for each in found]


def test_templates_differ_from_each_other():
    assert len(set(builtin_hashes())) == len(builtin_hashes()) > 2


@pytest.mark.full
def test_the_hashes_are_the_same_in_another_process():
    program = f"import runpy; print(runpy.run_path({__file__!r})['builtin_hashes']())"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == str(builtin_hashes())


def test_where_tvm_is_installed_does_not_count(monkeypatch):
    from tvm_ext.records import fingerprint as hashing
    from tvm_ext.schedules.libraries import calls

    usual = hashing.fingerprint(calls.relu)
    standard = sysconfig.get_path("stdlib")
    monkeypatch.setattr(hashing, "_LIBRARY_FOLDERS", (f"{standard}/",))
    assert hashing.fingerprint(calls.relu) == usual
