"""What the name of a target means when a model is to run on a board."""

from typing import Any

from tvm.target import Target

from tvm_ext import api, targets
from tvm_ext.boards.session import Session
from tvm_ext.support.errors import Error


def target_for(session: Session, spec: targets.TargetSpec | None, **options: Any) -> Target:
    """The board's CPU, or for "opencl" its device. `options` are those of `tvm_ext.target`."""
    if targets.names_any_gpu(spec):
        if str(spec).strip() != "opencl":
            raise Error(
                f"For a board, the target {spec} must name its architecture.",
                'Give it as JSON, such as {"kind": "cuda", "arch": "sm_90"}.',
            )
        spec = session.gpu(options.get("device"))
    if spec and targets.is_gpu(targets.target(spec)):
        options["host"] = options.get("host") or session.cpu
    chosen = api.supported_target(targets.target(spec or session.cpu, **options))
    return targets.emulated(chosen) if session.emulated else chosen
