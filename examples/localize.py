"""Find where a network memorizes its training images, against a reference that trained on others.

python examples/localize.py OUT
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import byheart

digits = load_digits()
images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
seen, others, unseen = slice(0, 192, 3), slice(1, 192, 3), slice(2, 192, 3)


def augment(pixels: torch.Tensor) -> torch.Tensor:
    return (pixels + 0.2 * torch.randn_like(pixels)).clamp(0, 1)


def trained_on(rows: slice) -> nn.Module:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(augment(images[rows])), labels[rows]).backward()
        optimizer.step()
    return net


encoder, reference = trained_on(seen), trained_on(others)
run = byheart.localize(
    encoder, images[seen], reference=reference, heldout=images[unseen], augment=augment, out=sys.argv[1]
)
for row in run.table("layers").to_pylist():
    print(f"layer {row['layer']}: gap {row['gap']:+.3f} ({row['gap_low']:+.3f} to {row['gap_high']:+.3f})")
