"""A relu that nothing could absorb, over its input as a flat array."""

from tvm import s_tir, te

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.workloads import Relu

VERSION = 1


def compute(cfg: Config, relu: Relu, data: te.Tensor) -> te.Tensor:
    """The stage "out"."""
    values = layouts.flat(data)
    return te.compute(values.shape, lambda at: epilogue.relu(values[at]), "out")


def schedule(cfg: Config, relu: Relu, sch: s_tir.Schedule) -> None:
    """A work-item for each vector."""
    work_items.elementwise(cfg, sch, "out")
