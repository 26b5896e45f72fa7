"""What `byheart demo vision` trains: a pair that is overfitted on purpose, on images that need no download."""

from dataclasses import replace

from sklearn.datasets import load_digits

from byheart.data.images.dataset import Images, open_images
from byheart.vision.settings import PairSettings

SETTINGS = PairSettings(width=8, shared=0, candidates=64, extra=600, epochs=800, batch_size=32, augment="weak")


def digits() -> Images:
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels."""
    data = load_digits()
    return replace(open_images(data.images / 16, data.target), name="scikit-learn's digits")
