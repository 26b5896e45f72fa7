"""An encoder made ready to score: on its device, with its taps chosen and its answers checked."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from byheart.errors import InputError, first_line
from byheart.models.devices import choose_device, evaluating
from byheart.models.hooks import read_hook_points, trace
from byheart.runs.executors import DeviceName
from byheart.vision.augmentations import Shape
from byheart.vision.encoders.encoder import Encoder
from byheart.vision.encoders.layers import choose_hook_points
from byheart.vision.encoders.store import open_encoder
from byheart.vision.settings import ScoreSettings

_CPU_BATCH_PIXELS = 1 << 19  # a channel of all the views in one pass
_ACCELERATOR_BATCH_PIXELS = 1 << 23
_LARGEST_OWN_SIDE = 512  # larger images need a size, or ten views of one would fill the memory
_DISAGREEMENT = 1e-3  # of a tap's largest value; rounding stays far below it


class Subject:
    def __init__(self, given: Any, found: Shape, settings: ScoreSettings, device: DeviceName | None = None) -> None:
        """`found` is the shape of the images, which counts where neither the settings nor the encoder give one."""
        self._device_name = device or settings.device
        self.device = choose_device(self._device_name)
        self.encoder = open_encoder(given).to(self.device)
        self.channels_last = False
        self.shape = self._settle_intake(found, settings)
        generator = torch.Generator().manual_seed(0)
        probe = torch.rand(3, *self.shape, generator=generator, dtype=torch.float32)
        with evaluating(self.encoder, self.device), torch.random.fork_rng([]):
            self.all_hook_points = trace(self.encoder.net, lambda count: self.embed(probe[:count]))
            self.hook_points = choose_hook_points(self.encoder.net, self.all_hook_points, settings.layers)
            self._check_steady(probe)
            self.width: int = self.embed(probe).shape[1]  # of the output

    @property
    def batch_views(self) -> int:
        pixels = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS
        return max(1, min(pixels // (self.shape[1] * self.shape[2]), 2048))

    def embed(self, views: Tensor, encoder: Encoder | None = None) -> Tensor:
        """The embeddings under this encoder, or under an edited copy of it."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return (encoder or self.encoder)(views.to(self.device).contiguous(memory_format=layout))

    def read(self, views: Tensor, reduce: Callable[[Tensor], Any]) -> tuple[Tensor, list[Any]]:
        """From one pass: the embeddings, and `reduce` of each tap."""
        return read_hook_points(self.encoder.net, self.hook_points, lambda: self.embed(views), reduce)

    def check_matches(self, reference: "Subject") -> None:
        mine, theirs = (
            {point.name: (point.positions, point.units) for point in each.hook_points} for each in (self, reference)
        )
        if differing := [name for name in mine | theirs if mine.get(name) != theirs.get(name)]:
            name = differing[0]
            here, there = (
                "{} positions x {} units".format(*each[name]) if name in each else "missing" for each in (mine, theirs)
            )
            raise InputError(
                f"The layers of the encoder and the reference differ: {name} is {here} in one and {there} in the "
                "other. Give two encoders of one architecture, or pick layers that they share with --layers."
            )
        if self.shape != reference.shape:
            raise InputError(
                f"The encoder takes images of {self.shape}, and the reference {reference.shape}. Pass --size."
            )

    def _settle_intake(self, found: Shape, settings: ScoreSettings) -> Shape:
        intake = self.encoder.intake
        size = (settings.size, settings.size) if settings.size else intake.size
        if size is None and min(found[1:]) > _LARGEST_OWN_SIDE:
            raise InputError(
                f"The images are {found[2]} x {found[1]} pixels, and a bare module brings no size of its own. "
                "Pass the one that it was trained at, such as size=224."
            )
        size = size or found[1:]
        if settings.mean is not None:
            intake = replace(intake, mean=settings.mean, std=settings.std)
        first = next((each.in_channels for each in self.encoder.modules() if isinstance(each, nn.Conv2d)), None)
        failures = []
        for channels in [intake.channels] if intake.channels else [found[0], *{first} & {1, 3}]:
            assert channels is not None
            self.encoder.intake = replace(intake, size=size, channels=channels)
            try:
                with evaluating(self.encoder, self.device), torch.random.fork_rng([]):
                    black = torch.zeros(2, channels, *size, dtype=torch.float32, device=self.device)
                    self.encoder.choose_output(black, settings.output_key)
                    self.embed(black)
            except InputError:
                raise
            except Exception as error:  # the user's own forward
                failures.append(error)
            else:
                return channels, *size
        raise InputError(
            f"{self.encoder.name} cannot take images of {size[1]} x {size[0]} pixels ({first_line(failures[0])}). "
            "Check --size, the channels of the images, and that it needs no other input."
        ) from failures[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On a worker, which has a device of its own."""
        vars(self).update(state, device=choose_device(state["_device_name"]))
        self.encoder.to(self.device)

    def _check_steady(self, probe: Tensor) -> None:
        """An image must get one answer, whatever shares its batch. Then try the faster memory layout."""

        def answers(views: Tensor) -> list[Tensor]:
            output, hook_points = self.read(views, lambda point: point[0].clone())
            return [*hook_points, output[0]]

        def disagreement(now: list[Tensor]) -> str | None:
            names = [*(point.name for point in self.hook_points), "the output"]
            pairs = zip(names, first, now, strict=True)
            return next((name for name, a, b in pairs if (a - b).abs().max() > _DISAGREEMENT * a.abs().max()), None)

        first = answers(probe[:2])
        for views in (probe[:2], probe[:2], probe[:2], torch.stack([probe[0], probe[1] ** 3, probe[2] / 2])):
            if name := disagreement(answers(views)):
                raise InputError(
                    f"{self.encoder.name} gives two answers for one input, at {name}, even in eval mode. Turn off "
                    "its random masking, noise or batch statistics, or that noise would be scored as memorization."
                )
        if self.device.type == "cpu":  # oneDNN's convolutions are faster with the channels last
            plain, self.encoder, self.channels_last = self.encoder, self.encoder.copy(), True
            try:
                self.encoder.to(memory_format=torch.channels_last)
                fits = disagreement(answers(probe[:2])) is None
            except RuntimeError:  # such as a .view() that needs the usual layout
                fits = False
            if not fits:
                self.encoder, self.channels_last = plain, False
