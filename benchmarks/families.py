"""Times transformers as PyTorch exports them, untuned, beside ONNX Runtime and OpenVINO.

    python benchmarks/families.py prepare FOLDER    # exports, checks and compiles
    python benchmarks/families.py time FOLDER

It needs the `full` extra and the Hugging Face hub. Any other .onnx file in FOLDER is taken too.
"""

import functools
import warnings
from pathlib import Path

import quantized
import staged

from tvm_ext.support.tables import aligned

#: Each one's repository, and the shapes of its inputs. Swin-T has seeded weights.
MODELS = {
    "sentences": (
        "sentence-transformers/all-MiniLM-L6-v2",
        {"input_ids": (1, 128), "attention_mask": (1, 128)},
    ),
    "whisper": ("openai/whisper-tiny", {"input_features": (1, 80, 3000)}),
    "dinov2": ("facebook/dinov2-small", {"pixel_values": (1, 3, 224, 224)}),
    "swin": ("", {"pixel_values": (1, 3, 224, 224)}),
    "wav2vec2": ("facebook/wav2vec2-base-960h", {"input_values": (1, 32000)}),
    "gpt2": ("distilbert/distilgpt2", {"input_ids": (1, 64)}),
}


def export(path: Path) -> None:
    import torch
    import transformers

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    repository, shapes = MODELS[path.stem]
    if repository:
        model = transformers.AutoModel.from_pretrained(repository)
    else:
        model = transformers.SwinModel(transformers.SwinConfig())
    model.config.use_cache = False

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = model.encoder if path.stem == "whisper" else model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.inner(**dict(zip(shapes, inputs, strict=True))).last_hidden_state

    kinds = (torch.long if name.endswith(("ids", "mask")) else torch.float32 for name in shapes)
    inputs = tuple(
        torch.ones(shape, dtype=kind) for shape, kind in zip(shapes.values(), kinds, strict=True)
    )
    # The older exporter lacks an operator of GPT-2's mask.
    way = (
        {"external_data": False} if path.stem == "gpt2" else {"dynamo": False, "opset_version": 17}
    )
    torch.onnx.export(States().eval(), inputs, path, **way)


def main() -> None:
    args = staged.arguments(__doc__)
    paths = {args.folder / f"{name}.onnx" for name in MODELS} | set(args.folder.glob("*.onnx"))
    rows = [("", "speed", "ms")]
    for path in sorted(each for each in paths if any(part in each.name for part in args.only)):
        if args.action == "time":
            rows.append(quantized.timed(path, args.threads, args.rounds)[1])
            continue
        if not path.exists():
            quantized.apart(functools.partial(export, path))
        quantized.prepare(path)
    print("\n".join(aligned(rows)) if rows[1:] else "Ready.")


if __name__ == "__main__":
    main()
