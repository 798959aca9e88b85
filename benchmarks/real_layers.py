"""The distinct convolutions of real architectures, read from timm without any weights."""

import math
import random
from collections import Counter

from tvm_ext.workloads import Conv2D, Step

#: Each at the image size that it was trained on.
CLASSIFIERS = """
    resnet50 resnet50d resnext50_32x4d resnext101_32x8d res2net50_26w_4s resnest50d skresnet18
    regnetx_002 regnetx_016 regnety_032 regnetx_064 regnetx_080 regnetz_b16 dpn68 dla46x_c
    vgg11 densenet121 inception_v3 inception_v4 legacy_xception nasnetalarge hrnet_w18_small
    mobilenetv1_100 mobilenetv2_100 mobilenetv3_large_100 mobilenetv4_conv_small mnasnet_100
    efficientnet_b0 efficientnetv2_s mixnet_m ghostnet_100 rexnet_100 lcnet_100 repvgg_b1g4
    convnext_tiny inception_next_tiny convmixer_1536_20 focalnet_tiny_lrf fastvit_t8
    ese_vovnet19b_dw cspdarknet53 selecsls42b vit_base_patch16_224
""".split()  # noqa: SIM905
#: Backbones as segmentation, detection and small sensors use them: the image, and the total
#: stride, which is kept down by dilation.
BACKBONES = [
    ("resnet50", (3, 513, 513), 8),
    ("mobilenetv2_100", (3, 513, 513), 16),
    ("resnet18", (3, 1024, 2048), 32),
    ("cspdarknet53", (3, 608, 608), 32),
    ("mobilenetv2_050", (3, 1080, 1920), 16),
    ("resnet18", (3, 32, 32), 32),
    ("mobilenetv1_100", (1, 96, 96), 32),
]
#: DeepLabV3's head, which timm lacks: the channels and the side of its input, and its dilations.
HEADS = [(2048, 33, (6, 12, 18)), (2048, 65, (12, 24, 36)), (320, 33, (6, 12, 18))]
#: From 3-D ResNet-18, R(2+1)D, X3D and a 3-D U-Net: the input, the output channels, the kernel,
#: the strides and the groups.
VOLUMES = [
    ((3, 16, 112, 112), 64, (3, 7, 7), (1, 2, 2), 1),
    ((64, 16, 56, 56), 64, (3, 3, 3), (1, 1, 1), 1),
    ((64, 16, 56, 56), 128, (3, 3, 3), (2, 2, 2), 1),
    ((256, 4, 14, 14), 256, (3, 3, 3), (1, 1, 1), 1),
    ((64, 16, 56, 56), 144, (1, 3, 3), (1, 1, 1), 1),
    ((144, 16, 56, 56), 64, (3, 1, 1), (1, 1, 1), 1),
    ((108, 16, 28, 28), 108, (3, 3, 3), (1, 1, 1), 108),
    ((48, 16, 28, 28), 108, (1, 1, 1), (1, 1, 1), 1),
    ((1, 64, 64, 64), 32, (3, 3, 3), (1, 1, 1), 1),
    ((96, 32, 32, 32), 32, (3, 3, 3), (1, 1, 1), 1),
]
#: Below this, a contestant's call from Python takes as long as its work.
_LEAST_FLOPS = 10**6
#: Above this, a layer is a classifier's dense one, written as a convolution.
_MOST_WEIGHTS = 2**24
_STEPS = (Step("bias"), Step("relu"))


def _traced(name: str, image: tuple[int, ...] = (), stride: int = 32) -> list[Conv2D]:
    import timm
    import torch

    options = {"in_chans": image[0], "output_stride": stride} if image else {}
    with torch.device("meta"):
        model = timm.create_model(name, **options).eval()
    found = []

    def note(layer: torch.nn.Conv2d, inputs: tuple[torch.Tensor]) -> None:
        sides = layer.padding
        if sides == "same":
            sides = [k // 2 * d for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
        window = (layer.kernel_size, layer.stride, (*sides, *sides), layer.dilation)
        shape = tuple(inputs[0].shape)
        found.append(Conv2D(shape, layer.out_channels, *window, layer.groups, epilogue=_STEPS))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(note)
    model(torch.empty(1, *(image or model.pretrained_cfg["input_size"]), device="meta"))
    return found


def _kind(conv: Conv2D) -> tuple[object, ...]:
    grouping = "plain" if conv.groups == 1 else "depthwise" if conv.weight_shape[1] == 1 else "some"
    is_odd = any(channels % 8 for channels in conv.weight_shape[:2] if channels > 1)
    return grouping, conv.kernel, conv.strides, conv.dilation != (1, 1), is_odd


def drawn(count: int, seed: int) -> dict[Conv2D, str]:
    """Layers, each with an architecture that has it. The kinds take turns, so rare ones appear."""
    sources = {conv: args[0] for args in [*BACKBONES, *zip(CLASSIFIERS)] for conv in _traced(*args)}
    for channels, side, rates in HEADS:
        for rate in rates:
            window = (3, 3), (1, 1), (rate,) * 4, (rate, rate)
            sources[Conv2D((1, channels, side, side), 256, *window, epilogue=_STEPS)] = "deeplabv3"
    layers = [
        conv
        for conv in sources
        if conv.flops >= _LEAST_FLOPS and math.prod(conv.weight_shape) <= _MOST_WEIGHTS
    ]
    random.Random(seed).shuffle(layers)
    seen: Counter[object] = Counter()
    places = {}
    for conv in layers:
        places[conv] = seen[_kind(conv)]
        seen[_kind(conv)] += 1
    return {conv: sources[conv] for conv in sorted(layers, key=places.__getitem__)[:count]}
