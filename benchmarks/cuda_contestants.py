"""The models of cuda_models.py, and each contestant's checked build of one."""

import contextlib

import numpy as np
import timm
import torch
import turns
import tvm

import tvm_ext
from tvm_ext.accuracy.bounds import TOLERANCE, relative_error
from tvm_ext.records import store

MODELS = {
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "mobilenetv2": "mobilenetv2_100",
    "efficientnet": "efficientnet_b0",
    "convnext": "convnext_tiny",
    "vit": "vit_base_patch16_224",
}
#: PyTorch's errors in reduced precision are not held to much; ours are held to twice those.
_LOOSE = 0.1


def seeded(name: str, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """timm starts residual branches at zero, which would hide most layers from the check."""
    torch.manual_seed(0)
    model = timm.create_model(MODELS[name]).requires_grad_(False)
    for label, weight in model.named_parameters():
        if weight.ndim == 1 and weight.abs().max() < 1e-3:
            weight.normal_(0 if label.endswith("bias") else 0.2, 0.02)
        elif weight.ndim == 1:
            weight.mul_(1 + torch.randn_like(weight) / 10)
    norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
    if norms:
        model.train()(torch.randn(4, 3, 224, 224))
    return model.eval(), torch.randn(batch, 3, 224, 224)


def in_precision(
    model: torch.nn.Module, x: torch.Tensor, precision: str
) -> tuple[torch.nn.Module, torch.Tensor]:
    """Moves the model to the device. By default PyTorch allows TF32 in convolutions only."""
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    if precision != "float16":
        return model.cuda(), x.cuda()
    options = {"device": "cuda", "dtype": torch.half, "memory_format": torch.channels_last}
    return model.to(**options), x.to(**options)


def output(model: torch.nn.Module, x: torch.Tensor, precision: str) -> np.ndarray:
    """With channels first, cuDNN would leave small layers in float32 though TF32 is allowed."""
    model, x = in_precision(model, x, precision)
    if precision == "tf32":
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    return model(x).float().cpu().numpy()


def pytorch(model: torch.nn.Module, x: torch.Tensor, precision: str, compiled: bool) -> turns.Ready:
    expected = output(model, x, "float32")
    torch.backends.cudnn.benchmark = True
    (model, x), graph = in_precision(model, x, precision), torch.cuda.CUDAGraph()
    forward = torch.compile(model, options={"freezing": True}) if compiled else model
    with torch.no_grad():
        forward(x)
        with torch.cuda.graph(graph):
            out = forward(x)
    graph.replay()
    bound = TOLERANCE if precision == "float32" else _LOOSE
    turns.check("PyTorch", out.float().cpu().numpy(), expected, bound)
    # The graph holds only the addresses of the input and the weights.
    return turns.Ready(lambda kept=(forward, x): graph.replay(), torch.cuda.synchronize)


def set_up(name: str, batch: int, precision: str, contestant: str) -> turns.Ready:
    torch.set_num_threads(2)
    model, x = seeded(name, batch)
    if contestant in ("eager", "compiled"):
        return pytorch(model, x, precision, contestant == "compiled")
    mod = tvm_ext.import_model(model, example_inputs=(x,))
    expected, bound = output(model, x, "float32"), TOLERANCE
    if precision != "float32":
        torch.backends.cuda.matmul.allow_tf32 = True
        bound = 2 * relative_error([output(model, x, precision)], [expected])
    libs = ["cudnn", "cublas"] if contestant == "mix" else []
    target = tvm_ext.target("cuda", libs=libs, precision=precision)
    with contextlib.ExitStack() as stack:
        if contestant != "mix":
            stack.enter_context(store.applying(None))
        if contestant == "stock":
            stack.enter_context(tvm_ext.disabled())
            target = tvm.target.Target.from_device(tvm.cuda())
        built = tvm.compile(mod, target)
    return turns.on_device(built, tvm.cuda(), x.numpy(), f"{contestant} on {name}", expected, bound)
