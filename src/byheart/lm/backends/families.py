"""The GPT-NeoX, GPT-2 and Llama families, described in the common terms that `Decoder` runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from byheart.models.linear import linear

Map = Callable[[Tensor], Tensor]

_PACK_BELOW_PARAMETERS = 500_000_000  # packing doubles the weights' memory for about a tenth more speed
HEAD_SLICE_TOKENS = 4096  # a slice of logits stays in the processor's cache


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
    blocks: list[Block]
    final_norm: Map
    head: list[Map]  # each gives the logits of the next `HEAD_SLICE_TOKENS` ids
    key_heads: int
    head_width: int
    positions: Tensor | None = None  # learned embeddings, (length, width)
    rotation: tuple[Tensor, Tensor] | None = None  # cosines and sines, each (length, rotated width)


class _UnsupportedError(Exception):
    pass


def parts_of(model: Any, length: int) -> Parts | None:
    """The model taken apart for sequences of up to `length` tokens, or None if that may change its output."""
    describe = _FAMILIES.get(type(model).__name__)
    is_stock = type(model).__module__.startswith("transformers.models.")
    if describe is None or not is_stock or any(map(_is_customized, model.modules())):
        return None
    pack = sum(parameter.numel() for parameter in model.parameters()) < _PACK_BELOW_PARAMETERS

    def fast(layer: Any) -> Map:
        if type(layer) not in (Conv1D, nn.Linear):
            raise _UnsupportedError
        return linear(layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias, pack=pack)

    try:
        return describe(model, length, fast, _head(model.get_output_embeddings(), pack))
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


def _head(layer: nn.Module, pack: bool) -> list[Map]:
    if type(layer) is not nn.Linear or layer.bias is not None:
        raise _UnsupportedError
    return [linear(rows, None, pack=pack) for rows in layer.weight.split(HEAD_SLICE_TOKENS)]


def _rotation(rotary: Any, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    if rotary.rope_type not in ("default", "linear", "llama3", "yarn"):
        raise _UnsupportedError  # the other kinds change with the length of the sequence
    cos, sin = rotary(like, torch.arange(length, device=like.device)[None])
    return cos[0], sin[0]


def _gpt_neox(model: Any, length: int, fast: Callable[[nn.Module], Map], head: list[Map]) -> Parts:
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
        rotation=_rotation(body.rotary_emb, length, body.embed_in.weight),
        blocks=[block(layer) for layer in body.layers],
        final_norm=body.final_layer_norm,
        head=head,
        key_heads=heads,
        head_width=model.config.hidden_size // heads,
    )


def _gpt2(model: Any, length: int, fast: Callable[[nn.Module], Map], head: list[Map]) -> Parts:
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
        blocks=[block(layer) for layer in body.h],
        final_norm=body.ln_f,
        head=head,
        key_heads=heads,
        head_width=model.config.hidden_size // heads,
    )


def _llama(model: Any, length: int, fast: Callable[[nn.Module], Map], head: list[Map]) -> Parts:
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
        rotation=_rotation(body.rotary_emb, length, body.embed_tokens.weight),
        blocks=[block(layer) for layer in body.layers],
        final_norm=body.norm,
        head=head,
        key_heads=model.config.num_key_value_heads,
        head_width=head_width,
    )


_FAMILIES = {
    "GPTNeoXForCausalLM": _gpt_neox,
    "GPT2LMHeadModel": _gpt2,
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _llama,
    "Qwen2ForCausalLM": _llama,
}
