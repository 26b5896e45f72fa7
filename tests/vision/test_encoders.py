"""Whatever form an encoder comes in, it gets its own inputs and is scored on its embedding."""

import json
from collections import namedtuple

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers as hf
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from pictures import SMALL_TOWER, convnet, noise, small_timm_resnet, timm_folder, values
from torch import nn

import byheart
from byheart import InputError
from byheart.vision.encoders import image_processors
from byheart.vision.encoders.store import save_encoder
from byheart.vision.scored_encoder import ScoredEncoder
from byheart.vision.settings import ScoreSettings

pytestmark = pytest.mark.usefixtures("no_reports")

BYTES = (noise(2, size=16) * 255).byte()
IMAGES = BYTES / 255
SIZE = {"height": 16, "width": 16}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
Both = namedtuple("Both", "logits embedding")


def ready(given, **settings):
    return ScoredEncoder(given, (3, 16, 16), ScoreSettings(device="cpu", **settings)).encoder


class Returning(nn.Module):
    """Has 6 features and 5 logits, and returns them as `pack` does."""

    def __init__(self, pack):
        super().__init__()
        self.body, self.head, self.pack = convnet()[:-1], convnet()[-1], pack

    def forward(self, x):
        features = self.body(x)
        return self.pack(self.head(features), features)


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (lambda logits, features: {"logits": logits, "features": features}, {}),
        (lambda logits, features: {"features": features, "logits": logits}, {}),
        (lambda logits, features: {"logits": logits, "last_hidden_state": features[:, None]}, {}),
        (lambda logits, features: {"loss": logits.sum(), "z": features}, {}),
        (Both, {}),
        (lambda logits, features: (features, logits), {}),
        (lambda logits, features: (logits, features), {"output_key": 1}),
        (lambda logits, features: {"features": logits, "z": features}, {"output_key": "z"}),
    ],
)
def test_the_embedding_is_found_among_what_a_module_returns(pack, settings, tmp_path):
    encoder = ready(Returning(pack), **settings)
    save_encoder(encoder, tmp_path)
    for each in (encoder, ready(byheart.load_encoder(tmp_path, into=Returning(pack)))):
        torch.testing.assert_close(each(IMAGES), convnet()[:-1](IMAGES))


def test_an_unclear_output_is_refused_with_its_keys(tmp_path):
    net = Returning(lambda logits, features: {"a": logits, "b": features})
    for settings, message in [({}, "returns a, b, and it is unclear"), ({"output_key": "c"}, "one of a, b")]:
        with pytest.raises(InputError, match=message):
            byheart.localize(net, noise(), out=tmp_path, **settings)
    assert byheart.localize(net, noise(), out=tmp_path, output_key="b").summary["output_width"] == 6
    assert ready(net, output_key="a").fingerprint() != ready(net, output_key="b").fingerprint()


def test_an_encoder_of_version_1_keeps_the_output_that_it_was_saved_with(tmp_path):
    net = Returning(lambda logits, features: {"logits": logits, "features": features})
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    index = {"format_version": 1, "recipe": {"library": "own", "class": "Returning"}, "intake": {}, "masks": []}
    (tmp_path / "encoder.json").write_text(json.dumps(index))
    torch.testing.assert_close(ready(byheart.load_encoder(tmp_path, into=net))(IMAGES), convnet()(IMAGES))


def features(model):
    return model.get_image_features(pixel_values=IMAGES).pooler_output


def pooled(model):
    return model(IMAGES).pooler_output


def two_towers(name, **more):
    config = getattr(hf, f"{name}Config")(text_config=TEXT, vision_config=SMALL_TOWER, **more)
    return getattr(hf, f"{name}Model")(config)


@pytest.mark.parametrize(
    ("build", "embed"),
    [
        (lambda: two_towers("Siglip"), features),
        (lambda: two_towers("CLIP", projection_dim=5), features),
        (lambda: two_towers("ChineseCLIP", projection_dim=5), features),
        (lambda: two_towers("MetaClip2", projection_dim=5), features),
        (lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**SMALL_TOWER)), pooled),
        (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**SMALL_TOWER)), pooled),
        (
            lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(projection_dim=5, **SMALL_TOWER)),
            lambda model: model(IMAGES).image_embeds,
        ),
        (
            lambda: hf.SiglipForImageClassification(two_towers("Siglip").config),
            lambda model: model.vision_model(IMAGES).last_hidden_state.mean(1),
        ),
        (lambda: hf.ViTModel(hf.ViTConfig(**SMALL_TOWER)), lambda model: model(IMAGES).last_hidden_state[:, 0]),
    ],
)
def test_the_trained_embedding_is_the_output(build, embed, tmp_path):
    model = build().eval()
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    save_encoder(ready(model), tmp_path / "saved")
    for given in (model, *(tmp_path / name for name in ("whole", "shards", "saved"))):
        torch.testing.assert_close(ready(given)(IMAGES), embed(model))


@pytest.fixture
def vit(tmp_path):
    model = hf.ViTModel(hf.ViTConfig(**SMALL_TOWER)).eval()
    model.save_pretrained(tmp_path / "vit")
    return model, tmp_path / "vit"


def write_processor(folder, kind, file="preprocessor_config.json", **settings):
    settings = {"image_processor_type": f"{kind}ImageProcessor", "size": SIZE} | settings
    (folder / file).write_text(json.dumps(settings if file.startswith("pre") else {"image_processor": settings}))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"file": "processor_config.json", "image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.4, 0.5]}),
        ("ViT", {}),
        ("ViT", {"image_mean": 0.4, "image_std": 0.2}),
        ("ViT", {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 56]}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("MobileViT", {"crop_size": SIZE, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.3, 0.4, 0.5]}),
        ("EfficientNet", {"include_top": True, "rescale_offset": True}),
    ],
)
def test_images_are_prepared_as_the_models_processor_does(kind, settings, vit, tmp_path):
    _, folder = vit
    write_processor(folder, kind, **settings)
    wanted = hf.AutoImageProcessor.from_pretrained(folder)(list(BYTES), return_tensors="pt")["pixel_values"].float()
    save_encoder(ready(folder), tmp_path / "saved")
    for encoder in (ready(folder), byheart.load_encoder(tmp_path / "saved")):
        seen = []
        encoder.net.embeddings.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0]))
        encoder(IMAGES)
        torch.testing.assert_close(seen[0], wanted, atol=1e-4, rtol=1e-4)
    exported = hf.AutoImageProcessor.from_pretrained(tmp_path / "saved")(list(BYTES), return_tensors="pt")
    torch.testing.assert_close(exported["pixel_values"], wanted, atol=1e-4, rtol=1e-4)


def test_stated_values_are_kept_to_the_digit_and_a_size_defaults_to_the_models(vit):
    mean, std = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 1]
    (vit[1] / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean, "image_std": std}))
    intake = ready(vit[1]).intake
    assert repr((intake.size, intake.mean, intake.std)) == repr(((16, 16), tuple(mean), tuple(std)))


def test_a_processor_that_mixes_channels_is_refused():
    colours = np.vstack([np.zeros(3), np.eye(3), [0.2, 0.5, 0.8]])
    with pytest.raises(InputError, match="more than scale and reorder"):
        image_processors._solve(colours, colours @ np.full((3, 3), 1 / 3), "grey")


@pytest.mark.parametrize("case", ["unfetched", "absent", "known to be absent", "cached"])
def test_a_processor_that_cannot_be_fetched_differs_from_none(case, vit, monkeypatch):
    model, folder = vit
    write_processor(folder, "ViT")

    def download(name, file):
        if (case, file) == ("cached", "preprocessor_config.json"):
            return folder / file
        if case == "absent":
            raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)
        raise LocalEntryNotFoundError(file)

    recorded = huggingface_hub._CACHED_NO_EXIST if case == "known to be absent" else None
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: recorded)
    if case == "unfetched":
        with pytest.raises(InputError, match="could not be fetched"):
            image_processors.processor_preprocessing("owner/vit", model.config)
    else:
        mean = image_processors.processor_preprocessing("owner/vit", model.config)[0].mean
        assert mean == ((0.5, 0.5, 0.5) if case == "cached" else None)


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {f"backbone.{name}": each for name, each in weights.items()},
        lambda weights: {name: each for name, each in weights.items() if name != "bn1.bias"},
    ],
)
def test_a_timm_folder_that_lacks_weights_is_refused(change, classes, tmp_path):
    file = timm_folder(small_timm_resnet(num_classes=classes), tmp_path) / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file)
    with pytest.raises(InputError, match=r"lacks \d+ weights, such as bn1.bias"):
        ready(tmp_path)


def test_a_timm_folder_needs_no_classifier(tmp_path):
    net = small_timm_resnet(num_classes=3)
    file = timm_folder(net, tmp_path) / "model.safetensors"
    net.reset_classifier(0)
    safetensors.torch.save_file(net.state_dict(), file)
    torch.testing.assert_close(ready(tmp_path).net(IMAGES), net(IMAGES))


def test_a_live_timm_model_scores_as_its_folder_does(tmp_path):
    net = small_timm_resnet(num_classes=0)
    live, named = (
        byheart.localize(given, noise(4), out=tmp_path / name, views=2)
        for name, given in [("live", net), ("named", timm_folder(net, tmp_path / "folder"))]
    )
    assert (live.summary["shape"], live.summary["mean"]) == ([3, 16, 16], [0.1, 0.2, 0.3])
    assert values(live, "units", "unitmem") == values(named, "units", "unitmem")


def test_a_live_timm_model_keeps_the_shape_that_it_was_built_for():
    intake = ready(timm.create_model("vit_tiny_patch16_224", img_size=32, in_chans=1, depth=1)).intake
    assert (intake.size, intake.channels, intake.mean) == ((32, 32), 1, (0.5,))
    grey = small_timm_resnet()
    grey.conv1 = nn.Conv2d(1, grey.bn1.num_features, 3)
    assert ready(grey).intake.channels == 1
