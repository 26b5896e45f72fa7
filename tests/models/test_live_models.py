"""A model in memory gives what its saved folder gives, and comes back unchanged."""

import copy
import types

import accelerate
import peft
import pytest
import tiny
import torch
import transformers as hf

from byheart.models.causal import CausalModel

TOKENS = torch.randint(tiny.VOCABULARY, (1, 100), generator=torch.Generator().manual_seed(0))


def logits(given, dtype):
    with torch.no_grad():
        return CausalModel(given, dtype=dtype).module(input_ids=TOKENS).logits


def assert_unchanged(net, before):
    after = dict([*net.named_parameters(), *net.named_buffers()])
    assert all(after[name].dtype == each.dtype and torch.equal(after[name], each) for name, each in before.items())


def tensors(net):
    return copy.deepcopy(dict([*net.named_parameters(), *net.named_buffers()]))


@pytest.mark.parametrize("family", ["llama", "soft-capped", "recurrent"])
@pytest.mark.parametrize(
    ("own", "dtype"),
    [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")],
)
def test_a_live_model_is_cast_as_a_saved_one(family, own, dtype, tmp_path):
    net = tiny.model(family).to(getattr(torch, own))
    net.save_pretrained(tmp_path)
    assert torch.equal(logits(net, dtype), logits(tmp_path, dtype))


def test_layers_that_loading_keeps_in_float32_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["input_layernorm"])
    net = tiny.model("llama")
    net.save_pretrained(tmp_path)
    live, saved = (CausalModel(each, dtype="bfloat16").module.state_dict() for each in (net, tmp_path))
    assert {name: each.dtype for name, each in live.items()} == {name: each.dtype for name, each in saved.items()}
    assert live["model.layers.0.input_layernorm.weight"].dtype == torch.float32


@pytest.mark.parametrize(("own", "dtype"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_dispatched_model_is_copied_without_its_wrappers(own, dtype, tmp_path):
    net = tiny.model("llama").to(getattr(torch, own))
    net.save_pretrained(tmp_path)
    net = accelerate.dispatch_model(net, {"": "cpu"}, force_hooks=True)
    before, config = tensors(net), net.config.to_dict()
    assert torch.equal(logits(net, dtype), logits(tmp_path, dtype))
    assert_unchanged(net, before)
    assert {"to", "forward", "_hf_hook"} <= vars(net).keys() and net.config.to_dict() == config


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", ["lora", "prompt tuning"])
def test_a_trainers_adapter_on_a_half_precision_base_equals_the_saved_one(method, dtype, tmp_path):
    tiny.model("llama").to(torch.bfloat16).save_pretrained(tmp_path / "base")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = {
        "lora": peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", target_modules="all-linear"),
        "prompt tuning": peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }[method]
    net, forward = peft.get_peft_model(base, config).eval(), base.forward
    base.forward = types.MethodType(lambda _, **inputs: forward(**inputs), base)  # as TRL leaves it
    net.save_pretrained(tmp_path / "adapter")
    before = tensors(net)
    torch.testing.assert_close(logits(net, dtype), logits(tmp_path / "adapter", dtype))
    assert_unchanged(net, before)
