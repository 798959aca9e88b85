"""Template tuning under AutoTVM's names. docs/tuning.md is the reference."""

from tvm_ext.autotvm import callback, record, task, tuner
from tvm_ext.autotvm.measure import LocalBuilder, LocalRunner, measure_option
from tvm_ext.autotvm.record import apply_history_best
from tvm_ext.autotvm.rpc_runner import RPCRunner
from tvm_ext.autotvm.templates import get_config, template
from tvm_ext.autotvm.tuner import GridSearchTuner, RandomTuner, XGBTuner
from tvm_ext.targets import emulated

__all__ = [
    "GridSearchTuner",
    "LocalBuilder",
    "LocalRunner",
    "RPCRunner",
    "RandomTuner",
    "XGBTuner",
    "apply_history_best",
    "callback",
    "emulated",
    "get_config",
    "measure_option",
    "record",
    "task",
    "template",
    "tuner",
]
