import copy

import pytest
import rings
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from byheart import InputError, ResMem, ResMemModule


def data(count, seed):
    keys, _, labels = rings.rows(count, seed)
    return TensorDataset(torch.tensor(keys).float(), torch.tensor(labels))


TRAIN, HELD, TEST = data(600, 0), data(200, 1), data(200, 2)


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(16, outputs)  # declared first, and run last
        self.body = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout())

    def forward(self, inputs):
        return self.head(self.body(inputs))


def test_it_is_used_like_the_model_and_leaves_it_as_it_was():
    net, (inputs, labels) = Net(), TEST.tensors
    before = copy.deepcopy(net.state_dict())
    wrapped = ResMemModule(net).fit(DataLoader(TRAIN, 64), DataLoader(HELD, 64))
    output = wrapped(inputs)
    assert output.dtype == torch.float32 and (output.argmax(1) == labels).float().mean() > 0.85
    assert net.training and not any(each._forward_pre_hooks for each in net.modules())
    assert all(torch.equal(before[name], each) for name, each in net.state_dict().items())
    assert wrapped.layer == "head" and wrapped.body is net.body
    with torch.no_grad():
        net.eval()
        expected = wrapped.memory.predict_proba(net.body(inputs), net(inputs))
    torch.testing.assert_close(output.softmax(1), torch.tensor(expected).float())
    torch.testing.assert_close(copy.deepcopy(wrapped)(inputs[:1]), output[:1], atol=1e-3, rtol=1e-3)


def test_a_named_layer_gives_its_input_before_it_is_overwritten():
    wrapped = ResMemModule(Net(), layer="body.2").fit(DataLoader(TRAIN, 64))
    assert wrapped.embed(TEST.tensors[0])[0].min() < 0
    with pytest.raises(InputError, match="no layer 'tail'"):
        ResMemModule(Net(), layer="tail")


def test_a_memory_is_tied_to_the_weights(tmp_path):
    net, inputs = Net(), TEST.tensors[0]
    wrapped = ResMemModule(net, layer="body").fit(DataLoader(TRAIN, 64))
    wrapped.memory.save(tmp_path / "store")
    assert torch.equal(ResMemModule(Net(), ResMem.load(tmp_path / "store"))(inputs), wrapped(inputs))
    net(inputs)  # in training mode, which moves the statistics of its BatchNorm
    for use in (lambda: wrapped(inputs), lambda: ResMemModule(net, ResMem.load(tmp_path / "store"))):
        with pytest.raises(InputError, match="other weights"):
            use()
    assert wrapped.fit(DataLoader(TRAIN, 64))(inputs).shape == (200, 3)


def test_one_logit_stays_one_logit():
    inputs, labels = TRAIN.tensors[0], (TRAIN.tensors[1] == 2).float()[:, None]
    output = ResMemModule(Net(1), ResMem(k=1)).fit([(inputs, labels)])(inputs)
    assert torch.equal(output > 0, labels.bool())


def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=0.5,
    )
    net = transformers.BertForSequenceClassification(config)
    return net, {"input_ids": torch.randint(50, (20, 6)), "labels": torch.arange(20) % 2}


def test_a_transformers_classifier_keeps_its_output_class():
    net, batch = bert()
    output = ResMemModule(net, ResMem(k=1)).fit([batch])(**batch)
    assert torch.equal(output.logits.argmax(1), batch["labels"])
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(output.logits, batch["labels"]))


def test_save_pretrained_keeps_the_memory(tmp_path):
    net, batch = bert()
    wrapped = ResMemModule(net, ResMem(k=1)).fit([batch])
    wrapped.save_pretrained(tmp_path)
    bare = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    for loaded in (ResMemModule.from_pretrained(tmp_path), ResMemModule(bare)):
        assert torch.equal(loaded(**batch).logits, wrapped(**batch).logits)
    assert not torch.equal(bare(**batch).logits.argmax(1), batch["labels"])
    nn.init.zeros_(bare.classifier.weight)
    assert not len(ResMemModule(bare).memory)
    nn.init.zeros_(net.classifier.weight)
    with pytest.raises(InputError, match="other weights"):
        wrapped.save_pretrained(tmp_path)
    assert len(ResMemModule.from_pretrained(tmp_path).memory) == 20


def test_no_method_of_the_model_runs_without_the_memory(tmp_path):
    class Predicting(Net):
        def predict(self, inputs):
            return self(inputs).argmax(1)

    wrapped, net = ResMemModule(Predicting()), bert()[0]
    with pytest.raises(InputError, match=r"without the memory.*\.model\.predict"):
        wrapped.predict(TEST.tensors[0])
    with pytest.raises(InputError, match="has no save_pretrained"):
        wrapped.save_pretrained(tmp_path)
    assert not hasattr(ResMemModule(net), "push_to_hub")
    assert ResMemModule(net).config is net.config and ResMemModule(net).num_parameters() == net.num_parameters()


def test_bad_loaders_and_models():
    for model, loader, message in [
        (Net(), [], "no batch"),
        (Net(), [TRAIN.tensors[0]], "no labels"),
        (nn.ReLU(), [TRAIN.tensors], "No linear layer"),
    ]:
        with pytest.raises(InputError, match=message):
            ResMemModule(model).fit(loader)


def test_logits_are_found_beside_features():
    class Both(Net):
        def forward(self, inputs):
            return (features := self.body(inputs)), self.head(features)

    features, logits = ResMemModule(Both(), ResMem(k=1)).fit([TRAIN.tensors])(TRAIN.tensors[0])
    assert features.min() == 0 and (logits.argmax(1) == TRAIN.tensors[1]).float().mean() > 0.99


@pytest.mark.parametrize(("outputs", "ending"), [(1, nn.Sigmoid()), (2, nn.Softmax(1))])
def test_probabilities_stay_probabilities(outputs, ending):
    inputs, labels = TRAIN.tensors[0], TRAIN.tensors[1] == 2
    output = ResMemModule(nn.Sequential(nn.Linear(2, outputs), ending), ResMem(k=1)).fit([(inputs, labels)])(inputs)
    assert 0 <= output.min() < output.max() <= 1 and torch.equal(output[:, -1] > 0.5, labels)
