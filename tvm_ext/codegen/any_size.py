"""Finishes a GPU's model with named sizes: TVM's machine, with our memory and our plan."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tvm_ext.codegen import shared_library
from tvm_ext.codegen.call_list import CallList
from tvm_ext.codegen.plan import Plan
from tvm_ext.codegen.scheduled import Scheduled
from tvm_ext.passes import kept_memory, routes
from tvm_ext.runtime import calls, vm
from tvm_ext.runtime.library import Library
from tvm_ext.runtime.model import Run
from tvm_ext.support import files, progress
from tvm_ext.support.size_rules import Rules


class AnySize:
    """It is linked before it runs, as it is for saving."""

    def __init__(self, scheduled: Scheduled, rules: Rules) -> None:
        progress.report("Generating code")
        self.manifest = scheduled.manifest
        if all(-1 not in shape for shape in scheduled.output_shapes):
            self.manifest = replace(self.manifest, target=self.manifest.target | {calls.PLAN: True})
        self.executable = replace(scheduled, manifest=self.manifest, keeps_memory=True).executable()
        plan = Plan(rules, CallList(), scheduled.output_shapes)
        own = Path(routes.object_file(kept_memory.SOURCE, self.manifest.arch))
        self._parts = {
            "plan.c": "\n".join(plan.exported()).encode(),
            shared_library.ROUTE: own.read_bytes(),
        }

    def start(self, device: int | str | None) -> Run:
        with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            self.save(path := Path(folder, "model.so"))
            with path.open("rb") as file:
                library = Library(file, "the model")
        return vm.Machines(vm.module_of(library), library, self.manifest, device)

    def save(self, path: files.PathLike) -> None:
        shared_library.save_model(self.executable, self.manifest.arch, path, self._parts)
