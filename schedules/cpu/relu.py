"""A relu that nothing could absorb. Its layout does not matter, so it runs over a flat array."""

from tvm import s_tir, te

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops
from tvm_ext.workloads import Relu

VERSION = 1


def compute(cfg: Config, relu: Relu, data: te.Tensor) -> te.Tensor:
    """The stage "out"."""
    flat = layouts.flat(data)
    return te.compute(flat.shape, lambda index: epilogue.relu(flat[index]), "out")


def schedule(cfg: Config, relu: Relu, sch: s_tir.Schedule) -> None:
    """Each core takes one stretch of vectors."""
    (index,) = sch.get_loops("out")
    vector = loops.vectorize(sch, cfg.hardware, index)
    loops.spread(sch, [vector], 2 * loops.planned_work(loops.extent(sch, vector)))
