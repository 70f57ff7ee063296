"""A server and its clients as real processes, which send themselves a signal at a chosen stage."""

import asyncio
import contextlib
import functools
import hashlib
import json
import logging
import multiprocessing
import os
import signal
import socket
import time
import warnings
from pathlib import Path

import torch
from declearn import messaging
from declearn.main import FederatedClient, FederatedServer
from declearn.model.torch import TorchModel
from torch.utils.data import TensorDataset

import declearn_torchdata as dt
from declearn_torchdata.integrations.declearn import private_manager

SERVER = "server"
STAGES = ("registration", "training", "evaluation", "last message")
STEPS = 4
_STAGE_OF = {
    messaging.MetadataQuery: "registration",
    messaging.EvaluationRequest: "evaluation",
    messaging.StopTraining: "last message",
}


class Hang(AssertionError):
    pass


def digest(weights):
    return hashlib.sha256(b"".join(v.tobytes() for v in weights.pack().values())).hexdigest()


@functools.cache
def warm_up():
    """Import what a private step needs once, and not in each process."""
    rows = TensorDataset(torch.ones(40, 2), torch.arange(40) % 2)
    plan = {"batch_size": 10, "max_grad_norm": 1, "steps": 12, "epsilon": 3, "accountant": "rdp"}
    list(
        dt.PrivateTrainer(
            torch.nn.Linear(2, 2), torch.nn.CrossEntropyLoss(), rows, **plan
        ).gradients()
    )
    return dt.PrivateClient, dt.InspectingServer


class Study(contextlib.AbstractContextManager):
    """A fault is `(stage, signal)`. In training and evaluation it strikes in round 2."""

    def __init__(self, folder, names="ab", *, rounds=3, private=True, shape=(4, 2), **options):
        self.folder, self.names, self.rounds = Path(folder), list(names), rounds
        self.private, self.shape, self.options, self.processes = private, shape, options, {}
        warm_up()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start_all(self, **faults):
        for name in [SERVER, *self.names]:
            self.start(name, faults.get(name))
        return self

    def start(self, name, fault=None):
        for left_over in (f"{name}.outcome", f"{name}.listening"):
            (self.folder / left_over).unlink(missing_ok=True)
        process = multiprocessing.get_context("fork").Process(target=self._run, args=(name, fault))
        process.start()
        self.processes[name] = process
        if name == SERVER:
            self.wait_for("server.listening")

    def wait_for(self, file, seconds=60):
        """Return False if the server ends before the file appears."""
        deadline = time.monotonic() + seconds
        while not (self.folder / file).exists():
            if file != "server.listening" and not self.processes[SERVER].is_alive():
                return (self.folder / file).exists()
            if time.monotonic() > deadline:
                raise Hang(f"no {file}")
            time.sleep(0.01)
        return True

    def signal(self, name, number):
        if self.processes[name].is_alive():
            os.kill(self.processes[name].pid, number)

    def outcome(self, name, seconds=60):
        """Wait for a process to end. One that was killed has no outcome."""
        self.processes[name].join(seconds)
        if self.processes[name].is_alive():
            raise Hang(f"{name} is still running")
        path = self.folder / f"{name}.outcome"
        return json.loads(path.read_text()) if path.exists() else None

    def noted(self, file):
        path = self.folder / file
        return path.read_text().split() if path.exists() else []

    def steps(self, name):
        """Return the private steps that a client really took, and those in its ledger."""
        path = self.folder / f"{name}.ledger"
        runs = json.loads(path.read_text())["runs"].values() if path.exists() else []
        return len(self.noted(f"{name}.steps")), sum(run["steps"] for run in runs)

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.join()

    def _note(self, file, word=1):
        with open(self.folder / file, "a") as notes:
            print(word, file=notes)

    def _run(self, name, fault):
        def reach(stage, number=2):
            nonlocal fault
            if fault and fault[0] == stage and number == 2:
                self._note("struck")
                (_, sent), fault = fault, None
                os.kill(os.getpid(), sent)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        warnings.simplefilter("ignore")
        logging.disable()
        outcome = {"error": None}
        try:
            (self._serve if name == SERVER else self._take_part)(name, reach, outcome)
        except BaseException as error:
            outcome["error"] = f"{type(error).__name__}: {error}"
        (self.folder / f"{name}.outcome").write_text(json.dumps(outcome))

    def _serve(self, _, reach, outcome):
        study, ours = self, not self.options.get("stock_server")

        class Server(dt.InspectingServer if ours else FederatedServer):
            async def initialization(self, config):
                async def once_one_has_joined():
                    while not self.netwk.client_names:
                        await asyncio.sleep(0.002)
                    reach("registration")

                self.watcher = asyncio.create_task(once_one_has_joined())
                asyncio.get_running_loop().call_soon(study._note, "server.listening")
                await super().initialization(config)

            async def training_round(self, number, *rest):
                study._note("began", time.monotonic())
                asyncio.get_running_loop().call_later(0.001, reach, "training", number)
                await super().training_round(number, *rest)
                study._note("trained", number)

            async def evaluation_round(self, number, *rest):
                asyncio.get_running_loop().call_soon(reach, "evaluation", number)
                await super().evaluation_round(number, *rest)
                study._note("evaluated", number)

            async def stop_training(self, rounds):
                asyncio.get_running_loop().call_soon(reach, "last message")
                await super().stop_training(rounds)

        options = {"checkpoint": str(self.folder / "run"), "verbose": False} if ours else {}
        server = Server(
            TorchModel(torch.nn.Linear(*self.shape), torch.nn.CrossEntropyLoss()),
            {"protocol": "websockets", "host": "127.0.0.1", "port": self.port, "heartbeat": 0.01},
            {"client_opt": {"lrate": 0.1}, "server_opt": {"lrate": 0.1, "modules": ["adam"]}},
            **options | self.options.get("server", {}),
        )
        config = {
            "rounds": self.rounds,
            "register": len(self.names),
            "training": {"batch_size": 10, "n_steps": self.options.get("steps", STEPS)},
        }
        config["training"] |= {"poisson": self.private, "n_epoch": None}
        if self.private:
            config["privacy"] = {"budget": (3.0, 1e-5), "sclip_norm": 1.0, "accountant": "rdp"}
        try:
            server.run(config)
        finally:
            outcome["history"] = getattr(server, "history", None)
        outcome["weights"] = digest(server.model.get_weights(trainable=True))

    def _take_part(self, name, reach, outcome):
        study, number, take_step = self, None, private_manager.private_step

        def noted_step(trainer):
            study._note(f"{name}.steps")
            gradients = take_step(trainer)
            reach("training", number)
            return gradients

        class Client(dt.PrivateClient if self.private else FederatedClient):
            async def _vet(self, received):
                if stage := _STAGE_OF.get(received.message_cls):
                    reach(stage, number if stage == "evaluation" else 2)
                await super()._vet(received)

            async def training_round(self, message):
                nonlocal number
                number = message.round_i
                if study.private:
                    study._note(f"{name}.noise", self.trainmanager.get_noise_multiplier())
                else:
                    reach("training", number)
                await super().training_round(message)

            async def stop_training(self, message):
                outcome["weights"] = digest(message.weights)
                await super().stop_training(message)

        private_manager.private_step = noted_step
        rows = self.options.get("rows", 40)
        x = torch.randn(2 * rows, self.shape[0]) + self.names.index(name) / len(self.names)
        parts = (dt.TorchDataset(TensorDataset(v, (v[:, 0] > 0).long())) for v in x.split(rows))
        options = {"ledger": self.folder / f"{name}.ledger"} if self.private else {}
        network = {"protocol": "websockets", "server_uri": f"ws://127.0.0.1:{self.port}"}
        options |= self.options.get("client", {})
        Client(network | {"name": name}, *parts, verbose=False, **options).run()
