"""Workloads: frozen, hashable descriptions of one layer, which are also its tuning key."""

from tvm_ext.workloads.base import Operand, Workload, ops
from tvm_ext.workloads.chain import Chain
from tvm_ext.workloads.conv2d import Conv2D, GatedConv2D
from tvm_ext.workloads.epilogue import Step
from tvm_ext.workloads.matmul import Attention, Matmul
from tvm_ext.workloads.norm import Norm
from tvm_ext.workloads.operands import arguments, results
from tvm_ext.workloads.recurrent import Recurrent
from tvm_ext.workloads.resize import Resize
from tvm_ext.workloads.serial import from_json, to_json
from tvm_ext.workloads.simple import Dense, Pool2D, Relu, Softmax

__all__ = [
    "Attention",
    "Chain",
    "Conv2D",
    "Dense",
    "GatedConv2D",
    "Matmul",
    "Norm",
    "Operand",
    "Pool2D",
    "Recurrent",
    "Relu",
    "Resize",
    "Softmax",
    "Step",
    "Workload",
    "arguments",
    "from_json",
    "ops",
    "results",
    "to_json",
]
