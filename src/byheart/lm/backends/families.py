"""The GPT-NeoX, GPT-2 and Llama families, described in the common terms that `Decoder` runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from byheart.models.linear import Linear, linear

Map = Callable[[Tensor], Tensor]

_PACK_BELOW_PARAMETERS = 500_000_000  # packing doubles the weights' memory for about a tenth more speed
_HEAD_SLICE_TOKENS = 4096  # a slice of logits stays in the processor's cache


@dataclass(frozen=True)
class Block:
    """One transformer block. Tensors are (..., width), or (..., heads, head width) inside attention."""

    project: Callable[[Tensor], tuple[Tensor, ...]]  # stream -> queries, keys, values
    merge: Map  # what the heads attended to -> what attention adds to the stream
    feed_forward: Map  # stream -> what the MLP adds to it
    parallel: bool  # the MLP reads the block's input, not the stream after attention
    scale: float


@dataclass(frozen=True)
class Parts:
    embed: Map
    positions: Tensor | None  # learned embeddings, (length, width)
    rotation: tuple[Tensor, Tensor] | None  # cosines and sines, each (length, rotated width)
    blocks: list[Block]
    final_norm: Map
    head: list[tuple[int, Linear]]  # first token id, and the logits from that id on
    key_heads: int
    head_width: int


class _UnsupportedError(Exception):
    pass


def parts_of(model: Any, length: int) -> Parts | None:
    """The model taken apart for sequences of up to `length` tokens, or None if that may change its output."""
    describe = _FAMILIES.get(type(model).__name__)
    if describe is None or not type(model).__module__.startswith("transformers.models."):
        return None
    if any(_is_customized(module) for module in model.modules()):
        return None
    try:
        return describe(model, length, _Layers(model))
    except (_UnsupportedError, AttributeError):  # another release of transformers may name parts differently
        return None


def _is_customized(module: nn.Module) -> bool:
    # transformers leaves idle hooks behind once hidden states have been asked for.
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return (
        any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)
        or "forward" in vars(module)
        or not type(module).__module__.startswith(("torch.nn.", "transformers."))
    )


class _Layers:
    """Makes the fast forms of one model's linear layers."""

    def __init__(self, model: nn.Module) -> None:
        self.pack = sum(parameter.numel() for parameter in model.parameters()) < _PACK_BELOW_PARAMETERS

    def __call__(self, layer: nn.Module) -> Linear:
        if type(layer) is Conv1D:
            return linear(layer.weight.T, layer.bias, pack=self.pack)
        if type(layer) is nn.Linear:
            return linear(layer.weight, layer.bias, pack=self.pack)
        raise _UnsupportedError

    def head(self, layer: nn.Module) -> list[tuple[int, Linear]]:
        if type(layer) is not nn.Linear or layer.bias is not None:
            raise _UnsupportedError
        return [
            (first, linear(layer.weight[first : first + _HEAD_SLICE_TOKENS], None, pack=self.pack))
            for first in range(0, len(layer.weight), _HEAD_SLICE_TOKENS)
        ]


def _rotation(rotary: Any, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    if rotary.rope_type not in ("default", "linear", "llama3", "yarn"):
        raise _UnsupportedError  # the other kinds change with the length of the sequence
    cos, sin = rotary(like, torch.arange(length, device=like.device)[None])
    return cos[0], sin[0]


def _gpt_neox(model: Any, length: int, fast: _Layers) -> Parts:
    body, heads = model.gpt_neox, model.config.num_attention_heads

    def block(layer: Any) -> Block:
        qkv, mlp = fast(layer.attention.query_key_value), layer.mlp
        up, down = fast(mlp.dense_h_to_4h), fast(mlp.dense_4h_to_h)
        return Block(
            project=lambda x: qkv(layer.input_layernorm(x)).unflatten(-1, (heads, -1)).chunk(3, -1),
            merge=fast(layer.attention.dense),
            feed_forward=lambda x: down(mlp.act(up(layer.post_attention_layernorm(x)))),
            parallel=layer.use_parallel_residual,
            scale=layer.attention.scaling,
        )

    return Parts(
        embed=body.embed_in,
        positions=None,
        rotation=_rotation(body.rotary_emb, length, body.embed_in.weight),
        blocks=[block(layer) for layer in body.layers],
        final_norm=body.final_layer_norm,
        head=fast.head(model.get_output_embeddings()),
        key_heads=heads,
        head_width=model.config.hidden_size // heads,
    )


def _gpt2(model: Any, length: int, fast: _Layers) -> Parts:
    body, heads = model.transformer, model.config.num_attention_heads

    def block(layer: Any) -> Block:
        qkv, up, down = fast(layer.attn.c_attn), fast(layer.mlp.c_fc), fast(layer.mlp.c_proj)
        # transformers spells this activation out in seven steps; torch has it in one.
        act = nn.GELU("tanh") if model.config.activation_function == "gelu_new" else layer.mlp.act
        return Block(
            project=lambda x: qkv(layer.ln_1(x)).unflatten(-1, (3, heads, -1)).unbind(-3),
            merge=fast(layer.attn.c_proj),
            feed_forward=lambda x: down(act(up(layer.ln_2(x)))),
            parallel=False,
            scale=layer.attn.scaling,
        )

    return Parts(
        embed=body.wte,
        positions=body.wpe.weight[:length],
        rotation=None,
        blocks=[block(layer) for layer in body.h],
        final_norm=body.ln_f,
        head=fast.head(model.lm_head),
        key_heads=heads,
        head_width=model.config.hidden_size // heads,
    )


def _llama(model: Any, length: int, fast: _Layers) -> Parts:
    body, head_width = model.model, model.model.layers[0].self_attn.head_dim
    if (getattr(model.config, "sliding_window", None) or length) < length:
        raise _UnsupportedError

    def block(layer: Any) -> Block:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [fast(attention.q_proj), fast(attention.k_proj), fast(attention.v_proj)]
        gate, up, down = fast(mlp.gate_proj), fast(mlp.up_proj), fast(mlp.down_proj)

        def project(x: Tensor) -> tuple[Tensor, ...]:
            x = layer.input_layernorm(x)
            return tuple(each(x).unflatten(-1, (-1, head_width)) for each in qkv)

        def feed_forward(x: Tensor) -> Tensor:
            x = layer.post_attention_layernorm(x)
            return down(mlp.act_fn(gate(x)).mul_(up(x)))

        return Block(project, fast(attention.o_proj), feed_forward, parallel=False, scale=attention.scaling)

    return Parts(
        embed=body.embed_tokens,
        positions=None,
        rotation=_rotation(body.rotary_emb, length, body.embed_tokens.weight),
        blocks=[block(layer) for layer in body.layers],
        final_norm=body.norm,
        head=fast.head(model.lm_head),
        key_heads=model.config.num_key_value_heads,
        head_width=head_width,
    )


_FAMILIES: dict[str, Callable[[Any, int, _Layers], Parts]] = {
    "GPTNeoXForCausalLM": _gpt_neox,
    "GPT2LMHeadModel": _gpt2,
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _llama,
    "Qwen2ForCausalLM": _llama,
}
