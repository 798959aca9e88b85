"""Times ten architectures that nothing was fitted on, untuned, beside ONNX Runtime and OpenVINO.

    python benchmarks/unseen.py prepare FOLDER    # exports, checks and compiles
    python benchmarks/unseen.py time FOLDER

They are timm's, with seeded weights. None is among those of real_layers.py.
"""

import functools
import statistics
import warnings
from pathlib import Path

import quantized
import staged

from tvm_ext.support.tables import aligned

MODELS = """
    dla34 repvgg_a1 mobileone_s1 spnasnet_100 hardcorenas_c
    xception41 cspresnext50 gernet_s hgnetv2_b0 repghostnet_100
""".split()  # noqa: SIM905


def export(path: Path) -> None:
    import timm
    import torch

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = timm.create_model(path.stem)
    image = torch.rand(4, *model.pretrained_cfg["input_size"])
    # Untrained norms would let the activations vanish, or zero a residual's branch.
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = None
        torch.nn.init.uniform_(norm.weight, 0.3, 0.7)
    with torch.no_grad():
        model(image)
    deployed = timm.utils.reparameterize_model(model.eval())
    torch.onnx.export(deployed, (image[:1],), path, dynamo=False, opset_version=17)


def main() -> None:
    args = staged.arguments(__doc__)
    paths = [args.folder / f"{x}.onnx" for x in MODELS if any(part in x for part in args.only)]
    if args.action == "time":
        timed = (quantized.timed(each, args.threads, args.rounds) for each in paths)
        speeds, rows = zip(*timed, strict=True)
        mean = ("geometric mean", f"{statistics.geometric_mean(speeds):.2f}", "")
        print("\n".join(aligned([("", "speed", "ms"), *rows, mean])))
        return
    for path in paths:
        if not path.exists():
            quantized.apart(functools.partial(export, path))
        quantized.prepare(path)


if __name__ == "__main__":
    main()
