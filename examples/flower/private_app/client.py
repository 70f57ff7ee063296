"""A site. Flower starts a new process for each round, so the budget lives in a ledger file."""

import logging

import torch
from flwr.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

import declearn_torchdata as dt
from declearn_torchdata.errors import PrivacyError

from .task import SCHEMA, make_model

DELTA = 1e-5

app = ClientApp()


@app.train()
def train(message, context):
    try:
        reply = train_round(message.content["arrays"], context.run_config, context.node_config)
        return Message(reply, reply_to=message)
    except PrivacyError as error:  # its text holds no data
        reason = f"The site refuses: {error}"
    except Exception:  # Flower would send its text, which may quote a record
        logging.exception("The round failed.")
        reason = "The site hit an error, whose details are in its own log."
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def train_round(weights, run, site):
    """The server chooses `run`. The table, the ledger and the cap are the site's own."""
    model = make_model()
    model.load_state_dict(weights.to_torch_state_dict())
    trainer = dt.PrivateTrainer(
        model,
        torch.nn.CrossEntropyLoss(),
        dt.TorchDataset(dt.read_table(site["table"]), schema=dt.Schema(SCHEMA)),
        batch_size=run["batch-size"],
        max_grad_norm=1,
        steps=run["steps"],
        epsilon=run["epsilon"],
        delta=DELTA,
        run=run["plan"],  # under the same name, a new trainer has only the steps that are left
        ledger=site["ledger"],
        max_budget=(site["max-epsilon"], DELTA),
    )
    if not (steps := min(run["steps-per-round"], trainer.steps_left)):
        raise PrivacyError("The privacy budget of this plan is spent.")
    optimizer = torch.optim.SGD(model.parameters(), lr=run["learning-rate"])
    for _ in trainer.gradients(steps):
        optimizer.step()
    # A loss or an accuracy would be exact, and so outside the budget.
    metrics = MetricRecord({"steps": steps})
    return RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
