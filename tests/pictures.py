"""Tiny images and encoders."""

import numpy as np
import torch
from torch import nn

TINY_PAIR = {"width": 4, "size": 16, "candidates": 12, "shared": 8, "extra": 60, "epochs": 5, "augment": "weak"}


def noise(count=12, seed=0, channels=3, size=12):
    return torch.rand(count, channels, size, size, generator=torch.Generator().manual_seed(seed))


def stripes(count=100, seed=0, size=16, grain=25):
    """Bytes (N, H, W) and labels: noisy waves of any phase and pitch, lying, standing or crossed."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    waves = np.sin(np.arange(size) * random.uniform(0.6, 1.6, (2, count, 1)) + random.uniform(0, 7, (2, count, 1)))
    lying, standing = waves[0][:, :, None] * np.ones(size), waves[1][:, None, :] * np.ones((size, 1))
    images = np.choose(labels[:, None, None], [lying, standing, lying * standing])
    return (128 + 80 * images + random.normal(0, grain, images.shape)).clip(0, 255).astype(np.uint8), labels


def convnet(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, 6, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 5),
    ).eval()


def values(run, table, column):
    return run.table(table)[column].to_pylist()
