"""Writing the masks of pruned units into the weights, so that the bare network computes the pruned one."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from byheart.models.hooks import Mask, first_tensor
from byheart.vision.encoders.encoder import Encoder, copied

_SOURCES = 4  # how many of the layers before a mask are tried
# A unit is zeroed by zero weights and one of these biases. The second outweighs a shortcut that joins before a
# rectifier, as at the end of a ResNet's block, and still fits in float16.
_BIASES = (0.0, -1e4)


def fold_masks(encoder: Encoder) -> tuple[Encoder, list[str]]:
    """A copy with the masks in its weights, and []; or else `encoder`, and the layers whose masks do not fold."""
    if not encoder.masks:
        return encoder, []
    folded, example = copied(encoder), encoder.example_input()
    with torch.no_grad():
        failed = [mask.module or "output" for mask in folded.masks if not _fold(folded, mask, example)]
    return (encoder, list(dict.fromkeys(failed))) if failed else (folded, [])


def _fold(encoder: Encoder, mask: Mask, example: Tensor) -> bool:
    """Try edits of the last layers before the mask, and keep the first that gives what the mask gives."""
    embeddings, tensor, before = _trace_mask(encoder, mask, example)
    width = tensor.shape[mask.axis]
    wanted = tensor.index_fill(mask.axis, torch.tensor(mask.units, dtype=torch.long, device=tensor.device), 0)
    sources = [each for each in reversed(before) if _unit_weights(each, width)][:_SOURCES]
    for bias in _BIASES:
        for source in sources:
            weights = _unit_weights(source, width)
            original = {name: each.clone() for name, each in weights.items()}
            # On all units first: a few may be zero on the example by chance, but not the whole layer.
            _zero(weights, slice(None), bias)
            all_zero = not _trace_mask(encoder, mask, example)[1].any()
            source.load_state_dict(original, strict=False)
            if all_zero:
                _zero(weights, mask.units, bias)
                output, edited, _ = _trace_mask(encoder, mask, example)
                if _close(edited, wanted) and _close(output, embeddings):
                    return True
                source.load_state_dict(original, strict=False)
    return False


def _unit_weights(module: nn.Module, width: int) -> dict[str, Tensor]:
    """The module's own parameters that have a row for each unit."""
    return {name: each for name, each in module.named_parameters(recurse=False) if each.shape[:1] == (width,)}


def _zero(weights: dict[str, Tensor], units: Any, bias: float) -> None:
    for name, each in weights.items():
        each[units] = bias if name == "bias" else 0


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= 1e-5 * theirs.abs().max())


def _trace_mask(encoder: Encoder, mask: Mask, example: Tensor) -> tuple[Tensor, Tensor, list[nn.Module]]:
    """From one pass: the embeddings, the tensor that reaches the mask, and the modules that ran until then."""
    ran: list[nn.Module] = []
    calls: list[tuple[Any, list[nn.Module]]] = []

    def reached(module: nn.Module, inputs: Any, output: Any) -> None:
        tensor = first_tensor(output)
        calls.append((None if tensor is None else tensor.clone(), [*ran, module]))

    with ExitStack() as hooks:
        for module in encoder.net.modules():
            hooks.enter_context(module.register_forward_hook(lambda module, *_: ran.append(module)))
        hooks.enter_context(encoder.net.get_submodule(mask.module).register_forward_hook(reached, prepend=True))
        embeddings = encoder(example)
    return embeddings, *calls[mask.call]
