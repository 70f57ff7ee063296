"""What the server and the sites agree on: the fields, and the model."""

import torch

# The ranges are public knowledge. Statistics of a site's own data would leak.
SCHEMA = {
    "x": {
        "age": {"range": [0, 110]},
        "bmi": {"range": [10, 45]},
        "pressure": {"range": [60, 200]},
    },
    "y": {"class": {"classes": ["well", "sick"]}},
}


def make_model():
    return torch.nn.Linear(3, 2)
