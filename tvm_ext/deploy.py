"""Exporting a model for C programs. docs/deploy.md and docs/standalone.md describe it."""

from typing import TYPE_CHECKING

from tvm_ext.runtime.deploy import export, new_folder
from tvm_ext.support.files import PathLike

if TYPE_CHECKING:
    import tvm

    from tvm_ext import api, targets

__all__ = ["export", "export_standalone"]


def export_standalone(
    model: "api.Source | tvm.IRModule",
    folder: PathLike,
    *,
    name: str = "net",
    target: "targets.TargetSpec" = "host",
    shapes: "api.Shapes | None" = None,
    records: "api.Records | None" = None,
    small: bool = False,
    with_avx512: bool = False,
    params: "api.Params | None" = None,
    example_inputs: object = None,
) -> None:
    """Compile `model` into a C library that needs no runtime, with a header and an example.

    `name` begins its symbols and files. `small` forgoes the algorithms that enlarge the weights.
    `with_avx512` gives an x86-64 library builds for AVX2 and AVX-512, of which it picks one. The
    other arguments are those of `tvm_ext.compile`. The folder must be new or empty, and it appears
    whole or not at all.
    """
    # These load TVM, which `export` of a saved model does without.
    from tvm_ext import api
    from tvm_ext.standalone import exporting

    plan = exporting.plan(model, name, target, small, with_avx512)
    with new_folder(folder) as staged, api.applying(records):
        plan.write(api.prepare(model, shapes, params, example_inputs), staged)
