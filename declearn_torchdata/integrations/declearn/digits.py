"""scikit-learn's bundled handwritten digits, for the demo."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset


def digits() -> TensorDataset:
    """Return 1,797 images of 8 x 8 pixels, flattened, with their labels.

    Each image is standardised on its own, so that no statistic of the dataset is used.
    """
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float()
    images = (images - images.mean(dim=1, keepdim=True)) / images.std(dim=1, keepdim=True)
    return TensorDataset(images, labels.long())
