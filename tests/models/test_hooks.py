import sys

import pytest
import timm
import torch
import torchvision
import transformers as hf
from pictures import noise
from torch import nn

import byheart
from byheart import InputError
from byheart.models.hooks import Mask, read_hook_points, trace
from byheart.vision.encoders.store import open_encoder, save_encoder
from byheart.vision.scored_encoder import ScoredEncoder
from byheart.vision.settings import ScoreSettings

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
NETS = {
    "timm-vit": lambda: timm.models.VisionTransformer(32, 8, embed_dim=16, depth=2, num_heads=2),
    "torchvision-vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32),
    "hf-vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(intermediate_size=32, **VIT)),
    "hf-mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(intermediate_size=32, **VIT)),
    "hf-clip": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(intermediate_size=32, **VIT)),
}


def scored_encoder(net, **settings):
    return ScoredEncoder(net, (3, 32, 32), ScoreSettings(device="cpu", **settings))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.same, self.relu = nn.Identity(), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.relu(self.same(x.clone())) - 1)


def test_overwritten_outputs_and_repeated_calls_stay_apart():
    net, x = Twice(), torch.tensor([[-2.0, 3.0]])
    hook_points = [
        point for point in trace(net, lambda count: net(x.expand(count, 2))) if point.module and not point.is_input
    ]
    _, read = read_hook_points(net, hook_points, lambda: net(x), lambda point: point.flatten().tolist())
    assert dict(zip([point.name for point in hook_points], read, strict=True)) == {
        "same": [-2, 3],
        "relu#1": [0, 3],
        "relu#2": [0, 2],
    }
    with pytest.raises(ZeroDivisionError):
        read_hook_points(net, hook_points, lambda: net(x), lambda point: 1 / 0)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in net.modules())


def test_a_sequence_first_layout_is_understood():
    layer = nn.Linear(4, 6)
    point = trace(layer, lambda count: layer(torch.zeros(5, count, 4)))[-1]
    output = torch.rand(5, 7, 6)
    assert torch.equal(point.arrange(output), output.transpose(0, 1))


@pytest.mark.parametrize("name", NETS)
def test_a_transformer_block_has_four_hook_points_that_add_up(name):
    model = scored_encoder(NETS[name]())
    assert [(point.kind, point.positions, point.units) for point in model.hook_points] == [
        (kind, 17, 16) for kind in ["attention", "stream", "mlp", "stream"] * 2
    ]
    *_, before, attention, middle, mlp, after = model.read(noise(2, size=32), torch.clone)[1]
    torch.testing.assert_close(before + attention, middle)
    torch.testing.assert_close(middle + mlp, after)


@pytest.mark.parametrize(
    ("build", "units"),
    [
        (lambda: timm.create_model("resnet10t"), [64, 64, 128, 256, 512]),
        (torchvision.models.resnet18, [64, 64, 64, 128, 128, 256, 256, 512, 512]),
        (
            lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2])),
            [4, 8, 16, 16],
        ),
    ],
)
def test_a_resnet_has_hook_points_at_its_stem_and_after_each_block(build, units):
    model = scored_encoder(build(), size=32)
    assert [point.units for point in model.hook_points] == units
    assert min(model.read(noise(2, size=32), torch.min)[1]) >= 0


def test_maps_with_their_channels_last_have_the_right_units():
    net = timm.models.SwinTransformer(32, 4, embed_dim=6, depths=(1, 1), num_heads=(1, 1), window_size=4)
    assert [point.units for point in scored_encoder(net).hook_points] == [6] * 4 + [12] * 4


def test_patterns_choose_layers_in_the_order_of_the_pass():
    hook_points = scored_encoder(
        NETS["timm-vit"](), layers=["blocks.*.mlp.fc2", "blocks.0.attn", "norm:input"]
    ).hook_points
    assert [point.name for point in hook_points] == [
        "blocks.0.attn",
        "blocks.0.mlp.fc2",
        "blocks.1.mlp.fc2",
        "norm:input",
    ]


@pytest.mark.parametrize("name", ["hf-vit", "hf-mae", "hf-clip", pytest.param("resnet18", marks=pytest.mark.real)])
def test_a_saved_encoder_gives_the_same_embeddings(name, tmp_path):
    model, images = scored_encoder(NETS[name]() if name in NETS else name, size=32), noise(2, size=32)
    whole, point = model.embed(images), model.hook_points[0]
    model.encoder.add_mask(Mask(point.module, point.call, point.unit_axis, [0, 3, 4]))
    save_encoder(model.encoder, tmp_path)
    torch.testing.assert_close(byheart.load_encoder(tmp_path)(images), model.embed(images), atol=1e-4, rtol=0)
    assert not torch.allclose(whole, model.embed(images), atol=1e-4)


def test_a_checkpoint_that_lacks_weights_or_takes_no_images_is_refused(trained, tmp_path):
    net = NETS["hf-vit"]()
    net.config.num_hidden_layers = 3
    net.save_pretrained(tmp_path)
    for folder, message in [(tmp_path, r"lacks \d+ weights"), (trained, "does not take images")]:
        with pytest.raises(InputError, match=message):
            open_encoder(folder)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install '\.\[vision\]'"):
        open_encoder("resnet18")
