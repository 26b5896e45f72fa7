"""Tiny images and encoders."""

import numpy as np
import torch
from torch import nn

TINY_PAIR = {"width": 4, "size": 16, "candidates": 12, "shared": 8, "extra": 60, "epochs": 5, "augment": "weak"}
SMALL_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
SMALL_TOWER |= {"image_size": 16, "patch_size": 8}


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


def small_timm_resnet(**options):
    import timm

    torch.manual_seed(0)
    facts = {"input_size": (3, 16, 16), "mean": (0.1, 0.2, 0.3), "test_input_size": None}
    options |= {"channels": (8, 8, 16, 16), "zero_init_last": False}
    return timm.create_model("test_resnet", pretrained_cfg_overlay=facts, **options).eval()


def timm_folder(net, folder):
    from timm.models._hub import save_for_hf

    save_for_hf(net, folder, safe_serialization=True)
    return folder


def values(run, table, column):
    return run.table(table)[column].to_pylist()
