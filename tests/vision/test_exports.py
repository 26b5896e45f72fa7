"""A pruned encoder's folder gives the pruned network in its own library, or nothing."""

import pytest
import safetensors.torch
import timm
import torch
import transformers as hf
from pictures import SMALL_TOWER, noise, small_timm_resnet, stripes, timm_folder

import byheart
from byheart.models.hooks import Mask
from byheart.report.registry import build
from byheart.vision.encoders.store import save_encoder, unfolded_layers
from byheart.vision.scored_encoder import ScoredEncoder
from byheart.vision.settings import ScoreSettings

pytestmark = pytest.mark.usefixtures("no_reports")

IMAGES = noise(3, seed=5, size=16)


def prune(encoder, out, **settings):
    images, labels = stripes(12)
    return byheart.prune(encoder, images, labels=labels, out=out, fractions=0.25, draws=1, views=2, **settings)


def masked_original(given, folder):
    """The embeddings of the unchanged weights under the folder's masks, which must change them."""
    encoder = ScoredEncoder(given, (3, 16, 16), ScoreSettings(device="cpu")).encoder
    before = encoder(IMAGES)
    for mask in byheart.load_encoder(folder).masks:
        encoder.add_mask(mask)
    assert not torch.allclose(before, encoder(IMAGES), atol=1e-4)
    return encoder(IMAGES)


@pytest.mark.parametrize(
    ("build", "embed"),
    [
        (
            lambda: hf.ViTModel(hf.ViTConfig(**SMALL_TOWER)),
            lambda folder: hf.AutoModel.from_pretrained(folder)(IMAGES).last_hidden_state[:, 0],
        ),
        (
            lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])),
            lambda folder: hf.AutoModel.from_pretrained(folder)(IMAGES).pooler_output.flatten(1),
        ),
        (
            lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(projection_dim=5, **SMALL_TOWER)),
            lambda folder: hf.CLIPVisionModelWithProjection.from_pretrained(folder)(IMAGES).image_embeds,
        ),
    ],
)
def test_transformers_loads_the_pruned_network(build, embed, tmp_path):
    model, folder = build().eval(), tmp_path / "encoders/highest-0.25"
    prune(model, tmp_path)
    for found in (embed(folder), byheart.load_encoder(folder)(IMAGES)):
        torch.testing.assert_close(found, masked_original(model, folder))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("build", [small_timm_resnet, lambda: timm.create_model("test_vit", img_size=16, depth=2)])
def test_timm_loads_the_pruned_network(build, live, tmp_path):
    given = build().eval() if live else timm_folder(build(), tmp_path / "folder")
    folder = prune(given, tmp_path / "run").path / "encoders/highest-0.25"
    plain = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    mean, std = (torch.tensor(plain.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    for found in (plain((IMAGES - mean) / std), byheart.load_encoder(folder)(IMAGES)):
        torch.testing.assert_close(found, masked_original(given, folder), atol=1e-4, rtol=1e-4)


def test_a_mask_that_no_weights_express_is_named_and_not_exported(tmp_path):
    model, folder = hf.ViTModel(hf.ViTConfig(**SMALL_TOWER)).eval(), tmp_path / "encoders/highest-0.25"
    block = next(name for name, each in model.named_modules() if type(each).__name__ == "ViTLayer")
    run = prune(model, tmp_path, layers=[block])
    assert run.summary["unfolded"]["encoders/highest-0.25"] == [block]
    assert f"No weights can express the pruning of {block}," in " ".join(build(run).paragraphs)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        hf.AutoModel.from_pretrained(folder)
    torch.testing.assert_close(byheart.load_encoder(folder)(IMAGES), masked_original(model, folder))


def test_a_shortcut_that_is_zero_on_the_probe_is_not_overlooked(pair, tmp_path):
    encoder = byheart.load_encoder(pair.path / "encoders/encoder")
    encoder.net.layer2[1].bias.data[0] = -100
    encoder.add_mask(Mask("res2", 0, 1, [0]))
    save_encoder(encoder, tmp_path)
    assert unfolded_layers(tmp_path) == ["res2"] and not (tmp_path / "model.safetensors").exists()


def test_an_altered_timm_model_is_saved_as_a_class_of_ones_own(tmp_path):
    net = small_timm_resnet()
    net.maxpool = torch.nn.Identity()
    folder = prune(net, tmp_path).path / "encoders/highest-0.25"
    assert not (folder / "config.json").exists()
    pruned = byheart.load_encoder(folder, into=net)
    net.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    torch.testing.assert_close(net(IMAGES), pruned.net(IMAGES))
