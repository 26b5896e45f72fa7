import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from byheart import InputError
from byheart.data.images import pixels
from byheart.data.images.dataset import open_images

BYTES = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
FLOATS = BYTES.transpose(0, 3, 1, 2) / np.float32(255)
LABELS = np.array([3, 1, 3, 1], np.uint8)


def read(given, labels=None):
    found = list(open_images(given, labels).pictures(None))
    return np.stack([each.pixels for each in found]), [each.label for each in found]


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    "given",
    [
        BYTES,
        BYTES.astype(np.int64),
        BYTES.astype(np.uint16) * 257,
        BYTES / 255,
        FLOATS,
        torch.from_numpy(FLOATS).requires_grad_(),
        np.concatenate([BYTES, np.full((4, 6, 5, 1), 255, np.uint8)], 3),
        [Image.fromarray(each) for each in BYTES],
    ],
)
def test_arrays_in_any_layout(given):
    assert read(given)[0] == pytest.approx(FLOATS)


def test_labels_come_with_datasets_and_archives(tmp_path):
    np.savez(tmp_path / "a.npz", images=BYTES, labels=LABELS)
    np.savez(tmp_path / "b.npz", x_train=BYTES, y_train=LABELS[:, None], x_test=BYTES[:2], y_test=LABELS[:2])
    np.save(tmp_path / "c.npy", BYTES)
    np.save(tmp_path / "labels.npy", np.eye(4)[LABELS])
    for given in [
        (torch.utils.data.TensorDataset(torch.from_numpy(FLOATS), torch.from_numpy(LABELS)),),
        ([{"image": image, "label": label} for image, label in zip(BYTES, LABELS, strict=True)],),
        ([[image, label] for image, label in zip(BYTES, LABELS, strict=True)],),
        (tmp_path / "a.npz",),
        (f"{tmp_path}/b.npz:x_train",),
        (tmp_path / "c.npy", tmp_path / "labels.npy"),
    ]:
        images, labels = read(*given)
        assert images == pytest.approx(FLOATS) and labels == ["3", "1", "3", "1"]


def test_idx_files_find_their_labels(tmp_path):
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(BYTES[..., 0])))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    images, labels = read(tmp_path / "t-images-idx3-ubyte.gz")
    assert images == pytest.approx(FLOATS[:, :1]) and labels == ["3", "1", "3", "1"]


def test_image_files_in_any_mode(tmp_path):
    colour, grey, exif = Image.fromarray(BYTES[0]), Image.fromarray(BYTES[0, ..., 0]), Image.Exif()
    exif[0x0112] = 6
    colour.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    colour.convert("CMYK").save(tmp_path / "cmyk.tiff")
    colour.convert("RGBA").save(tmp_path / "opaque.PNG")
    grey.save(tmp_path / "grey.png")
    grey.convert("P").save(tmp_path / "palette.png")
    Image.fromarray(BYTES[0, ..., 0].astype(np.uint16) * 257).save(tmp_path / "sixteen.png")
    grey.convert("I").save(tmp_path / "int.tiff")
    Image.new("RGBA", (5, 6), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    expected = dict.fromkeys(["turned.png", "cmyk.tiff", "opaque.PNG"], FLOATS[0]) | {"clear.png": np.ones((3, 6, 5))}
    expected |= dict.fromkeys(["grey.png", "sixteen.png", "int.tiff"], FLOATS[0, :1]) | {
        "palette.png": FLOATS[0, [0, 0, 0]]
    }
    for name, wanted in expected.items():
        assert read(tmp_path / name)[0][0] == pytest.approx(wanted), name


@pytest.mark.parametrize("suffix", ["pgm", "png", "tiff"])
@pytest.mark.parametrize("brightest", [250, 300])
def test_the_depth_comes_from_the_file_and_not_from_its_values(suffix, brightest, tmp_path):
    Image.fromarray(np.full((4, 4), brightest, np.uint16)).save(tmp_path / f"dark.{suffix}")
    with Image.open(tmp_path / f"dark.{suffix}") as image:
        for given in (tmp_path / f"dark.{suffix}", [image]):
            assert read(given)[0][0] == pytest.approx(np.full((1, 4, 4), brightest / 65535))


def test_32_bit_values_above_a_byte_have_no_known_white(tmp_path):
    Image.fromarray(np.full((4, 4), 300, np.int32)).save(tmp_path / "deep.tiff")
    with pytest.raises(InputError, match=r"deep\.tiff has signed or 32-bit values"):
        read(tmp_path / "deep.tiff")


def test_a_folder_gives_labels_and_a_corrupt_image_keeps_its_number(caplog, tmp_path):
    for name in ["cat/a.png", "cat/b.png", "dog/deep/c.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(BYTES[0]).save(tmp_path / name)
    (tmp_path / "cat/a.png").write_bytes((tmp_path / "cat/a.png").read_bytes()[:70])
    (tmp_path / "README.txt").touch()
    images = open_images(tmp_path)
    found = [(each.image, each.label, bool(each.error)) for each in images.pictures(None)]
    assert found == [(0, None, True), (1, "cat", False), (2, "dog", False)] and images.other_files == 1
    assert not caplog.text and len(list(images.pictures(None, warn=True))) == 3
    assert caplog.text.count("Skipping") == 1 and "a.png" in caplog.text


def test_an_image_past_the_limit_is_refused_from_its_header(monkeypatch, tmp_path):
    monkeypatch.setattr(pixels, "MAX_PIXELS", 29)
    Image.fromarray(BYTES[0]).save(tmp_path / "large.png")
    with pytest.raises(InputError, match=r"large\.png is over the limit of 29 pixels"):
        open_images(tmp_path).fingerprint()


def test_bad_inputs_are_named(tmp_path):
    class Jittering(list):
        def __getitem__(self, number):
            return torch.rand(3, 4, 4)

    np.savez(tmp_path / "two.npz", a=BYTES, b=BYTES)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "cut.npy", BYTES)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-1])
    (tmp_path / "cut-idx").write_bytes(idx(BYTES)[:-1])
    for given, message in [
        ((tmp_path / "two.npz",), r"holds a, b.*two\.npz:NAME"),
        ((tmp_path / "objects.npy",), "Cannot read"),
        ((tmp_path / "cut.npy",), "Cannot read"),
        ((tmp_path / "cut-idx",), "not a whole IDX file"),
        ((tmp_path / "missing",), "does not exist"),
        ((tmp_path,), "holds no image files"),
        ((BYTES.reshape(4, -1),), "N x C x H x W"),
        ((BYTES * 1.0,), "not 0 to 1"),
        ((BYTES, tmp_path / "missing"), "is no .npy, .npz or IDX file"),
        ((BYTES, [1, 2]), "4 images and 2 labels"),
        ((torch.utils.data.DataLoader(BYTES),), r"\.dataset"),
        ((Jittering([0, 0]),), "random transforms"),
    ]:
        with pytest.raises(InputError, match=message):
            read(*given)


def test_labels_belong_to_their_own_images(tmp_path):
    for name in ["train/cat/a.png", "train/dog/a.png", "val/cat/a.png"]:
        (tmp_path / name).parent.mkdir(parents=True)
        Image.fromarray(BYTES[0]).save(tmp_path / name)
    assert read([tmp_path / "train", tmp_path / "val"])[1] == ["cat", "dog", "cat"]
    assert read([tmp_path / "train/cat", tmp_path / "train/dog"])[1] == ["cat", "dog"]
    np.savez(tmp_path / "a.npz", images=BYTES, labels=LABELS, heldout=BYTES)
    assert read(f"{tmp_path}/a.npz:heldout")[1] == [None] * 4
