"""Take a PyTorch segmentation network, with its unpooling, resize and softmax, to an OpenCL device.

Run it with `python tutorials/pytorch_to_opencl.py [DEVICE]`, where DEVICE is a number or a part of
a name. It needs the `torch` extra and an OpenCL driver; without a GPU, `apt install
pocl-opencl-icd` gives one. It writes segment.so and segment_mali.so into the current folder.
"""

import sys

import numpy as np
import torch
from torch import nn

import tvm_ext
from tvm_ext import opencl


class Segmenter(nn.Module):
    """For each pixel of an image twice as large, the probabilities of four classes."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.pool = nn.MaxPool2d(2, return_indices=True)
        self.unpool = nn.MaxUnpool2d(2)
        self.classify = nn.Conv2d(8, 4, 1)
        self.enlarge = nn.Upsample(scale_factor=2, mode="bilinear")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pooled, indices = self.pool(self.encode(image))
        return self.enlarge(self.classify(self.unpool(pooled, indices))).softmax(dim=1)


# 1. Import. Load your trained weights first; eval() freezes the batch norm.
torch.manual_seed(0)
net, image = Segmenter().eval(), torch.rand(1, 3, 32, 32)
module = tvm_ext.import_model(net, example_inputs=(image,))

# 2. Choose a device. A GPU comes first, so without a choice a GPU is used if there is one.
for number, gpu in enumerate(opencl.devices()):
    print(f"device {number}: {gpu}")
device = sys.argv[1] if len(sys.argv) > 1 else None

# 3. Compile. The schedules follow from that device's limits. With strict=True, a layer that the
# device cannot run is an error, so nothing can bounce through the host unnoticed.
model = tvm_ext.compile(module, tvm_ext.target("opencl", device=device, strict=True))
print(model.explain())

# 4. Save, load and run. The first run has the driver build the kernels, which are then cached.
model.save("segment.so")
loaded = tvm_ext.load("segment.so", device=device)
(probabilities,) = loaded.run(image.numpy())
print(f"ran on {loaded.device.device_name}")
print(f"agrees: {np.allclose(probabilities, net(image).detach().numpy(), atol=1e-5)}")

# 5. For a GPU that is elsewhere, name a preset and the CPU beside it. Saving for another
# architecture needs its linker: host="rk3399" takes `apt install gcc-aarch64-linux-gnu`.
tvm_ext.compile(module, tvm_ext.target("mali", host="host")).save("segment_mali.so")
