"""Wrote tvm_ext/records/frozen.json.gz and fingerprints.json, under release cb4f470.

PYTHONPATH=RELEASE python tests/data/cb4f470/freeze.py RELEASE
"""

import gzip
import json
import runpy
import sys
import types
from pathlib import Path

import tvm_ext
from tvm_ext.records import fingerprint

here = Path(__file__).parent
assert Path(tvm_ext.__file__).is_relative_to(sys.argv[1])
streams, references = {}, {}


class Recorder(fingerprint._Walk):
    def __init__(self):
        super().__init__({"tvm_ext"})
        self.open = [[]]

    def _add(self, text):
        self.open[-1].append(text)

    def visit(self, value):
        if id(value) in references:
            self.open[-1].append(references[id(value)])
        else:
            super().visit(value)

    def _visit_once(self, value):
        module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        named = getattr(sys.modules.get(module), name, None) is value
        if isinstance(value, types.ModuleType):
            part = value.__name__
        else:
            part = f"{module}:{name}" if named else f"#{len(references)}"
        outside = named and not module.startswith("tvm_ext")
        references[id(value)] = {"module": module, "name": name} if outside else {"part": part}
        self.open[-1].append(references[id(value)])
        if not outside:
            self.open.append([])
            super()._visit_once(value)
            streams[part] = self.open.pop()


Recorder().visit([tvm_ext.epilogue, tvm_ext.hardware, tvm_ext.kernel])
packed = gzip.compress(json.dumps(streams).encode(), mtime=0)
(here.parents[2] / "tvm_ext" / "records" / "frozen.json.gz").write_bytes(packed)

uses = runpy.run_path(str(here / "uses_of_helpers.py"))["USES"]
hashes = {each.__name__: fingerprint.fingerprint(each) for each in uses}
(here / "fingerprints.json").write_text(json.dumps(hashes, indent=1) + "\n")
