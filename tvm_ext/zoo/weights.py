"""Where a built-in model's weights come from: a seeded generator, or a published checkpoint."""

import math
from typing import Protocol

import numpy as np

from tvm_ext.support.errors import Error, gist

Shape = tuple[int, ...]


class Weights(Protocol):
    """Looks up a weight. `mean` and `spread` describe values that suit it, were they made up."""

    def __call__(self, name: str, shape: Shape, mean: float, spread: float) -> np.ndarray: ...


class Seeded:
    """Uniform weights, the same on every run. Being bounded, a variance stays positive."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def __call__(self, name: str, shape: Shape, mean: float, spread: float) -> np.ndarray:
        unit = self._random.random(shape, np.float32) * 2 - 1
        return mean + spread * math.sqrt(3) * unit


class Pretrained:
    """timm's ImageNet weights, through the Hugging Face cache."""

    def __init__(self, family: str) -> None:
        try:
            from huggingface_hub import hf_hub_download
            from safetensors.numpy import load_file
        except ImportError as error:
            raise Error(
                f"Pretrained weights need the {error.name} package.",
                "Install it with: pip install 'tvm_ext[pretrained]'",
            ) from error
        repository = f"timm/{family}.a1_in1k"
        try:
            self._tensors = load_file(hf_hub_download(repository, "model.safetensors"))
        except Exception as error:  # The hub's errors have no common base.
            raise Error(
                f"Cannot fetch the weights of {repository}: {gist(error)}",
                f"Check the network, or use {family}, which has seeded weights.",
            ) from error

    def __call__(self, name: str, shape: Shape, mean: float, spread: float) -> np.ndarray:
        return self._tensors[name].reshape(shape)
