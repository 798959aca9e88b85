"""Train a small PyTorch network, and compile it to one file that runs without PyTorch.

Run it with `python tutorials/pytorch_to_one_file.py`. It needs the `torch` extra, and writes
bars.so into the current folder.
"""

import numpy as np
import torch
from torch import nn

import tvm_ext

SIZE = 16


def make_batch(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images, each with one bright bar: a row for class 0, a column for class 1."""
    images = 0.3 * torch.randn(count, 1, SIZE, SIZE)
    labels = torch.randint(2, (count,))
    for image, label, place in zip(images, labels, torch.randint(SIZE, (count,)), strict=True):
        image.select(1 + int(label), int(place)).add_(1)
    return images, labels


class Net(nn.Module):
    """An encoder and a decoder that share the pool's indices, as in SegNet, then a classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.pool = nn.MaxPool2d(2, return_indices=True)
        self.unpool = nn.MaxUnpool2d(2)
        self.decode = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d(4))
        self.classify = nn.Linear(8 * (SIZE // 4) ** 2, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pooled, indices = self.pool(self.encode(images))
        features = self.decode(self.unpool(pooled, indices))
        return self.classify(features.flatten(1)).softmax(dim=1)


# 1. Train.
torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
for _ in range(80):
    images, labels = make_batch(32)
    optimizer.zero_grad()
    nn.functional.nll_loss(net(images).clamp_min(1e-9).log(), labels).backward()
    optimizer.step()

# 2. Import. eval() freezes the batch norm; in training mode it is refused. The example input
# fixes the shapes, the batch size among them.
net.eval()
images, labels = make_batch(32)
module = tvm_ext.import_model(net, example_inputs=(images,))

# 3. Compile for this machine, and save the code and the weights together.
tvm_ext.compile(module, target="host").save("bars.so")

# 4. Load and run. From here on only NumPy is needed. The shell can do the same:
#    tvm-ext run bars.so --inputs images.npy --outputs probabilities.npz
(probabilities,) = tvm_ext.load("bars.so").run(images=images.numpy())

expected = net(images).detach().numpy()
print(f"accuracy on new images: {np.mean(probabilities.argmax(1) == labels.numpy()):.0%}")
print(f"largest difference from PyTorch: {np.abs(probabilities - expected).max():.1e}")
