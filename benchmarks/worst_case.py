"""The fewest flips that bring ResNet-20 in int8 to 11%, for five batches of training images."""

import numpy as np
from common import DATA

BATCH = 128


def training_images(inputs):
    """Scaled as the test images are, by the line through their values and their pixels."""
    test, train = (
        np.load(DATA / "cifar10" / f"cifar10-{n}.npz") for n in ("test", "train-first10k")
    )
    raise NotImplementedError
