"""Fine-tune a Hugging Face text model on clinical notes, with privacy for each patient.

python examples/text_model.py [a model's name, or its folder] [steps]
"""

import sys

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import declearn_torchdata as dt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INPUTS = ["input_ids", "attention_mask"]
FINDINGS = {
    "routine": ["feels well", "sleeps well", "wound has healed", "walks without help"],
    "urgent": ["severe chest pain", "high fever", "short of breath", "heavy bleeding"],
}


def made_up_notes(tokenizer, patients, seed):
    """Each patient has one to three notes."""
    rng = np.random.default_rng(seed)
    patient = np.arange(patients).repeat(rng.integers(1, 4, patients))
    triage = rng.choice(list(FINDINGS), len(patient))
    texts = [f"day {rng.integers(1, 30)}: {rng.choice(FINDINGS[kind])}" for kind in triage]
    # A fixed length, since padding to the longest note would let one note change the others.
    notes = tokenizer(texts, padding="max_length", truncation=True, max_length=10)
    notes.update(patient=patient, triage=triage)
    return dt.TorchDataset(notes, x=INPUTS, y="triage", classes=list(FINDINGS), person="patient")


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    tokenizer = AutoTokenizer.from_pretrained(name)
    network = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(FINDINGS))
    network.base_model.requires_grad_(False)  # fewer trained weights take less noise
    layers = next(m for m in network.base_model.modules() if isinstance(m, torch.nn.ModuleList))
    layers[-1].requires_grad_(True)
    model = dt.KeywordModule(network, INPUTS, output="logits").train()

    trainer = dt.PrivateTrainer(
        model,
        torch.nn.CrossEntropyLoss(),
        made_up_notes(tokenizer, 1000, seed=0),
        batch_size=200,
        max_grad_norm=1,
        steps=int(sys.argv[2]) if len(sys.argv) > 2 else 20,
        epsilon=3,
    )
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in trainer.gradients():
        optimizer.step()

    inputs, labels, _ = next(made_up_notes(tokenizer, 200, seed=1).generate_batches(200))
    with torch.no_grad():
        accuracy = (model.eval()(*inputs).argmax(1) == labels).float().mean().item()
    print(f"Accuracy {accuracy:.0%} on new patients, at epsilon {trainer.spent()[0]:.2f}.")
