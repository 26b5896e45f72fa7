"""Training one encoder. All randomness comes from the seed and the step, so resuming changes nothing."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from byheart.errors import InputError
from byheart.runs.run import PARTS
from byheart.vision.augmentations import DRAWS, PRESETS, augmented
from byheart.vision.encoders.backbones import build_backbone
from byheart.vision.encoders.encoder import Encoder, Preprocessing
from byheart.vision.encoders.store import save_tensors
from byheart.vision.pair import TRAINED_ON, Pair
from byheart.vision.settings import PairSettings
from byheart.vision.training.objectives import OBJECTIVES

_log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 30
_WARM_UP = 0.1
_GRADIENT_NORM = 3.0
_REFERENCE_SEED_OFFSET = 1 << 40  # with --separate-starts; far from the seeds that people use


def warmup_cosine(done: float) -> float:
    """The share of the peak learning rate: a linear warm-up, then a cosine."""
    if done < _WARM_UP:
        return done / _WARM_UP
    return (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2


def untrained(settings: PairSettings, channels: int, seed: int) -> tuple[Encoder, Any]:
    """An encoder with its initial weights, and the objective around its network."""
    options = {name: getattr(settings, name) for name in ("architecture", "norm", "size", "width", "depth")}
    options |= {"channels": channels, "pool": "avg" if settings.method == "mae" else "token"}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        objective = OBJECTIVES[settings.method](build_backbone(**options)).float()
    preprocessing = Preprocessing((settings.size, settings.size), channels, (0.5,), (0.5,), settings.augment)
    spec = {"library": "byheart", "options": options}
    return Encoder(objective.net, settings.architecture, preprocessing, spec), objective


class Trainer:
    def __init__(self, pair: Pair, role: str, settings: PairSettings, device: torch.device) -> None:
        """Trains the pair's encoder or its reference, and resumes from its checkpoint if there is one."""
        self._pixels, self._rows, self._settings = pair.pixels, pair.rows(*TRAINED_ON[role]), settings
        self._device, self._checkpoint = device, pair.folder / PARTS / "training" / f"{role}.safetensors"
        seed = settings.seed + (_REFERENCE_SEED_OFFSET if role == "reference" and settings.separate_starts else 0)
        self.encoder, self._objective = untrained(settings, pair.pixels.shape[1], seed)
        self._objective.to(device, memory_format=torch.channels_last).train()
        learned = [each for each in self._objective.parameters() if each.requires_grad]
        groups = [
            {"params": [each for each in learned if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in learned if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, foreach=True)
        self._batch = min(settings.batch_size, len(self._rows))
        self.steps_per_epoch = len(self._rows) // self._batch
        self.steps = settings.epochs * self.steps_per_epoch
        self.losses: list[float] = []  # one per step
        if self._checkpoint.exists():
            self._restore()

    def run(self) -> Iterator[int]:
        """Train to the end, and yield 1 after each step."""
        saved = time.monotonic()
        while len(self.losses) < self.steps:
            with torch.enable_grad():
                self.losses.append(self._step(len(self.losses)))
            if time.monotonic() - saved >= _CHECKPOINT_SECONDS or len(self.losses) == self.steps:
                self._save()
                saved = time.monotonic()
            yield 1

    def _step(self, step: int) -> float:
        settings, objective = self._settings, self._objective
        epoch, index = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([settings.seed, 1, epoch]).permutation(self._rows)
        batch = torch.from_numpy(self._pixels[order[index * self._batch :][: self._batch]]).to(self._device) / 255
        step_seed = int(np.random.default_rng([settings.seed, 2, step]).integers(1 << 62))
        generator = torch.Generator().manual_seed(step_seed)
        draws = torch.rand(len(batch), objective.views, DRAWS, generator=generator).to(self._device)
        views = augmented(batch, draws, PRESETS[str(settings.augment)], self._pixels.shape[1:])
        views = self.encoder.normalize(views.unflatten(0, (len(batch), -1)).transpose(0, 1).flatten(0, 1))
        loss = objective(views.contiguous(memory_format=torch.channels_last), generator)
        if not loss.isfinite():
            raise InputError(f"Training diverged at step {step:,}. Lower --learning-rate, and choose another --out.")
        for group in self._optimizer.param_groups:
            group["lr"] = (settings.learning_rate or 0) * warmup_cosine((step + 0.5) / self.steps)
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(objective.parameters(), _GRADIENT_NORM, foreach=True)
        self._optimizer.step()
        objective.after_step(step / self.steps)
        return loss.item()

    def _save(self) -> None:
        tensors = {f"model/{name}": each for name, each in self._objective.state_dict().items()}
        for number, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{number}/{name}": each for name, each in state.items()}
        self._checkpoint.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(tensors | {"losses": torch.tensor(self.losses)}, self._checkpoint)

    def _restore(self) -> None:
        try:
            tensors = safetensors.torch.load_file(self._checkpoint)
        except safetensors.SafetensorError:
            _log.warning("%s is damaged, so its training starts again.", self._checkpoint)
            return
        self.losses = tensors.pop("losses").tolist()
        model, optimizer = {}, self._optimizer.state_dict()
        for key, tensor in tensors.items():
            kind, *names = key.split("/")
            if kind == "model":
                model[names[0]] = tensor
            else:
                optimizer["state"].setdefault(int(names[0]), {})[names[1]] = tensor
        self._objective.load_state_dict(model)
        self._optimizer.load_state_dict(optimizer)
