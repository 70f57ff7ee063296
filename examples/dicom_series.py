"""Train privately on CT series in DICOM, with one person per patient. The scans are made up."""

import tempfile
from pathlib import Path

import numpy as np
import pydicom
import torch
from pydicom.uid import CTImageStorage, generate_uid

import declearn_torchdata as dt


def write_series(folder, hounsfield):
    folder.mkdir(parents=True)
    image = pydicom.Dataset()
    image.SOPClassUID, image.SeriesInstanceUID = CTImageStorage, generate_uid()
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.RescaleSlope, image.RescaleIntercept = 1, -1024
    for depth, plane in enumerate(hounsfield):
        image.ImagePositionPatient = [0, 0, 5 * depth]
        image.set_pixel_data((plane + 1024).clip(0).astype(np.uint16), "MONOCHROME2", 12)
        image.save_as(folder / f"{image.SOPInstanceUID}.dcm", enforce_file_format=True)


def write_hospital(root):
    """Each patient has two series of their lungs, and every other patient has a nodule."""
    rng, lines = np.random.default_rng(0), ["patient,folder,nodule"]
    for patient in range(150):
        row, column = rng.integers(10, size=2)
        for visit in range(2):
            lungs = rng.normal(-800, 50, (3, 16, 16))
            lungs[1:, row : row + 6, column : column + 6] += 800 * (patient % 2)
            write_series(root / f"p{patient}/{visit}", lungs)
            lines.append(f"p{patient},p{patient}/{visit},{patient % 2}")
    (root / "series.csv").write_text("\n".join(lines))


def add_scan(row):
    return row | {"scan": dt.decode_volume(root / row["folder"], (2, 8, 8), window=(-1000, 0))}


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    write_hospital(root)
    series = dt.read_table(root / "series.csv").map(add_scan).cache()

train, valid = series.split([0.8, 0.2], key="patient")
data = dt.TorchDataset(train, x="scan", y="nodule", person="patient")

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Conv3d(1, 4, 2),
    torch.nn.AdaptiveMaxPool3d(1),
    torch.nn.Flatten(),
    torch.nn.Linear(4, 2),
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
trainer = dt.PrivateTrainer(
    model, torch.nn.CrossEntropyLoss(), data, batch_size=40, max_grad_norm=1, epochs=20, epsilon=8
)
for _ in trainer.gradients():
    optimizer.step()

scans, nodules, _ = next(dt.TorchDataset(valid, x="scan", y="nodule").generate_batches(len(valid)))
accuracy = (model(scans).argmax(1) == nodules).float().mean().item()
print(f"Accuracy on new patients: {accuracy:.0%}, at ε = {trainer.spent()[0]:.2f} per patient")
