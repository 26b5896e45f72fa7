"""Which weights a folder or a hub name stands for. The hub is a cache folder, read offline."""

import pickle
import shutil

import huggingface_hub.constants
import peft
import pytest
import tiny
import torch
from sharded import WINDOW

import byheart
from byheart.lm.audit.saved_run import audited_model
from byheart.lm.backends.huggingface_loading import origins_of
from byheart.models import causal
from byheart.models.causal import CausalModel

FIRST, SECOND = "a" * 40, "b" * 40
TOKENS = torch.arange(5, 17)[None]


def llama(seed=0):
    return tiny.model("llama", seed)


def adapted(base, name, revision=None):
    base.name_or_path = str(name)
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(base, config, revision=revision).eval()


def save(net, folder):
    options = {"save_embedding_layers": False} if isinstance(net, peft.PeftModel) else {}
    net.save_pretrained(folder, **options)


def assert_computes(model, net):
    with torch.no_grad():
        torch.testing.assert_close(model.module(TOKENS).logits, net(TOKENS).logits, atol=1e-3, rtol=1e-3)


def on_a_worker(model, monkeypatch):
    monkeypatch.setattr(causal, "_RECEIVED", {})
    return pickle.loads(pickle.dumps(model))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Save some parts as a commit of a hub repository, and point a branch at it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def commit(name, number, *parts, branch="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        for part in parts:
            save(part, repository / "snapshots" / number)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(number)

    return commit


def test_tuned_weights_are_not_hidden_by_a_stale_adapter(tmp_path, caplog, monkeypatch):
    save(llama(), tmp_path / "base")
    tuned = llama(1)
    for part in (adapted(llama(), tmp_path / "base"), tuned):
        save(part, tmp_path / "both")
    model = CausalModel(tmp_path / "both")
    assert_computes(model, tuned)
    assert "without the adapter" in model.notes[0] and caplog.text.count(model.notes[0]) == 1
    assert model.doubts == [] and model.adapter_base is None and model.base_model().name == str(tmp_path / "base")
    shutil.rmtree(tmp_path / "base")
    assert_computes(on_a_worker(model, monkeypatch), tuned)


def test_merged_weights_on_the_hub_do_not_get_their_adapter_twice(publish):
    publish("org/base", FIRST, llama())
    net = adapted(llama(), "org/base")
    publish("org/both", FIRST, net)
    publish("org/both", FIRST, merged := net.merge_and_unload())
    assert_computes(CausalModel("org/both"), merged)


@pytest.mark.parametrize(
    ("named", "dtype"), [("base", torch.float32), ("base", torch.float16), ("both", torch.float32)]
)
def test_an_adapter_beside_its_own_base_is_added(named, dtype, tmp_path, monkeypatch):
    save(llama(), tmp_path / "base")
    save(llama().to(dtype), tmp_path / "both")
    base = CausalModel(tmp_path / "both").module
    save(net := adapted(base, tmp_path / named), tmp_path / "both")
    model = CausalModel(tmp_path / "both")
    assert_computes(model, net)
    assert_computes(on_a_worker(model, monkeypatch), net)
    assert "both are loaded" in model.notes[0]
    with net.disable_adapter():
        assert_computes(model.base_model(), net)


def test_an_adapter_that_cannot_be_placed_is_a_doubt_until_its_base_is_named(tmp_path):
    net = adapted(llama(), tmp_path / "gone")
    for part, folder in ((llama(), "base"), (llama(), "both"), (net, "both")):
        save(part, tmp_path / folder)
    unsure, told = CausalModel(tmp_path / "both"), CausalModel(tmp_path / "both", spare_base=tmp_path / "base")
    assert_computes(unsure, llama())
    assert_computes(told, net)
    assert "--base" in unsure.doubts[0] and told.doubts == []


def test_an_adapter_is_loaded_onto_the_revision_that_it_names(publish, tmp_path):
    publish("org/base", FIRST, llama(), tiny.tokenizer(), branch="step1000")
    publish("org/base", SECOND, llama(1), tiny.tokenizer(bos=True))
    save(net := adapted(llama(), "org/base", "step1000"), tmp_path / "adapter")
    model = CausalModel(tmp_path / "adapter")
    assert_computes(model, net)
    assert_computes(model.base_model(), llama())
    assert model.base_model().name == "org/base@step1000" and model.notes == []
    assert model.revision_of(model.tokenizer_origin) == FIRST


@pytest.mark.parametrize("name", ["org/base", "org/adapter"])
def test_the_audited_commits_are_reopened_and_sent_after_the_branches_moved(name, publish, tmp_path, monkeypatch):
    net = adapted(llama(), "org/base")
    publish("org/base", FIRST, llama(), tiny.tokenizer())
    publish("org/adapter", FIRST, net)
    net = net if name == "org/adapter" else llama()
    run = byheart.audit(name, tiny.records(tiny.windows(net, 5, 4, 4)), out=tmp_path / "run", **WINDOW)
    commits = run.manifest["inputs"]["origins"]["commits"]
    assert commits["model"] == commits["tokenizer"] == FIRST
    assert commits["adapter_base"] == (FIRST if name == "org/adapter" else None)
    driver = CausalModel(name)
    assert driver.fingerprint == run.manifest["fingerprints"]["model_weights"]

    publish("org/base", SECOND, llama(1), tiny.tokenizer(bos=True))
    publish("org/adapter", SECOND, adapted(llama(2), "org/base"))
    assert CausalModel(name).fingerprint != driver.fingerprint
    assert_computes(on_a_worker(driver, monkeypatch), net)
    assert_computes(audited_model(run, None, None)[0].causal, net)
    assert byheart.replay(run, document=4)[0]["extracted"]

    shutil.rmtree(tmp_path / "hub" / f"models--{name.replace('/', '--')}" / "snapshots" / FIRST)
    with pytest.raises(byheart.InputError, match=f"commit {FIRST}"):
        byheart.replay(run, document=4)


def test_the_commits_of_a_separate_tokenizer_and_base_are_recorded(publish, tmp_path):
    publish("org/tokenizer", SECOND, llama().config, tiny.tokenizer())
    publish("org/base", FIRST, llama())
    run = byheart.audit(
        llama(), tiny.records([range(2, 12)]), tokenizer="org/tokenizer", out=tmp_path / "run", **WINDOW
    )
    assert run.manifest["inputs"]["origins"]["commits"]["tokenizer"] == SECOND
    publish("org/tokenizer", FIRST, llama().config, tiny.tokenizer(bos=True))
    assert audited_model(run, llama(), None)[1]("a")["input_ids"] == tiny.tokenizer()("a")["input_ids"]
    assert origins_of(CausalModel(llama()), None, CausalModel("org/base"))["commits"]["base"] == FIRST
