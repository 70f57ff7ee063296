"""The `simulate` and `demo` commands: choose sites, a model and settings for `dt.simulate`."""

import copy
import dataclasses
import importlib.util
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..collate.columns import leaves
from ..dataset import TorchDataset
from ..errors import OptionError, printable, show, warn
from ..federation.default_model import ClassError, DefaultModel, Features, SquaredError, head
from ..federation.digits import digits
from ..federation.simulation import VALIDATION_SHARE, simulate
from ..pipes.partitioning import partition
from ..pipes.pipe import Pipe
from ..specs.model import checked
from .loading import call, check_output, load
from .options import DataOptions

_MOST_CLASSES = 20  # more distinct whole numbers than this are classes only if they count from 0
_ROWS_FOR_SCALING = 1024
_TARGET_BINS = 5
_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


@dataclasses.dataclass
class Sites:
    clients: int
    scheme: str = "iid"
    by: str | None = None
    alpha: float = 0.5
    seed: int = 0


@dataclasses.dataclass
class Training:
    rounds: int
    batch_size: int | None
    learning_rate: float | None
    epsilon: float | None
    delta: float = 1e-5
    max_grad_norm: float = 1.0


@dataclasses.dataclass
class _Task:
    """The rows to share out, how to serve any part of them, and their labels."""

    rows: Pipe
    data: TorchDataset
    targets: torch.Tensor
    classifies: bool
    codes: np.ndarray  # each row's class, or for a quantity its bin
    names: list[str]


def run(
    options: DataOptions,
    sites: Sites,
    training: Training,
    *,
    model: str | None,
    regression: bool,
    plot: Path | None,
) -> None:
    if plot is not None:
        check_output(plot, options)
        _check_plot(plot)
    data = load(options)
    private = training.epsilon is not None
    if private and data._selection.infers_classes:
        warn("The classes were read from the data, and ε does not cover that.")
    torch.manual_seed(sites.seed)
    module, loss = _own_model(model) if model else (None, None)
    task = _task(data, regression, own_model=module is not None, own_loss=loss is not None)
    if module is None:
        module, loss = _default_model(task, private)
    elif loss is None:
        _check_outputs(module, task)
        loss = ClassError() if task.classifies else SquaredError()
    _train(task, module, loss, sites, training, plot)


def run_demo(clients: int, epsilon: float | None, plot: Path | None) -> None:
    if plot is not None:
        _check_plot(plot)
    task = _task(TorchDataset(digits(), classes=range(10)), regression=False)
    torch.manual_seed(0)
    module = head(64, 10, private=epsilon is not None)
    training = Training(15, 32, 0.3, None) if epsilon is None else Training(20, 96, 1.0, epsilon)
    _train(task, module, nn.CrossEntropyLoss(), Sites(clients), training, plot)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise OptionError(f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise OptionError('--plot needs matplotlib: in the checkout, run pip install ".[plot]".')


def _task(
    data: TorchDataset, regression: bool, *, own_model: bool = False, own_loss: bool = False
) -> _Task:
    reader = data._reader
    if not torch.is_tensor(reader.synthetic_row[1]):
        raise OptionError("Training needs one label per sample. For a table, pass --y.")
    rows = Pipe(data.dataset)
    rows = rows if reader.kept is None else rows._view(reader.kept)
    chunks = np.array_split(np.arange(len(reader)), -(-len(reader) // 256))
    targets = torch.cat([torch.as_tensor(reader.labels(chunk)) for chunk in chunks])
    if targets.ndim > 1 and targets[0].numel() > 1:
        if not own_model:
            raise OptionError("The default model takes one label per sample. Pass --model.")
        whole = not targets.is_floating_point()
        return _Task(rows, data, targets, whole, np.zeros(len(rows), np.int64), ["all"])
    values, codes = np.unique(targets.flatten().double().numpy(), return_inverse=True)
    few = len(values) <= _MOST_CLASSES and (values == values.round()).all()
    countable = few or np.array_equal(values, np.arange(len(values)))
    if regression or not (reader.classes or reader.class_names or countable):
        edges = np.unique(
            np.quantile(targets.double().numpy(), np.linspace(0, 1, _TARGET_BINS + 1))
        )
        names = [f"from {edge:.4g}" for edge in edges[:-1]] or ["all"]
        return _Task(
            rows, data, targets, False, edges[1:-1].searchsorted(values[codes], "right"), names
        )
    named = reader.class_names
    names = [named[int(value)] if named else f"{value:.15g}" for value in values]
    are_codes = not targets.is_floating_point() and np.array_equal(values, np.arange(len(values)))
    if reader.kept is not None and not (own_loss or named or are_codes):
        # Spelt-out classes give the codes 0 to k-1, whatever numbers the table uses.
        data = data._over(rows, classes=names)
        targets = torch.from_numpy(codes)
        print(f"The labels {', '.join(names[:_MOST_CLASSES])} are served as classes from 0.")
    elif reader.classes is not None:
        data = data._over(rows, classes=reader.classes.values)
    return _Task(rows, data, targets, True, codes, names)


def _own_model(target: str) -> tuple[nn.Module, nn.Module | None]:
    made = call(target)
    module, loss = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not (isinstance(module, nn.Module) and isinstance(loss, nn.Module | None)):
        raise OptionError(f"{show(target)} must return a torch module, or (module, loss).")
    return module, loss


def _check_outputs(module: nn.Module, task: _Task) -> None:
    """A single score for several classes, or too few scores, would fit the wrong thing."""
    x, y, _ = task.data._reader.synthetic_row
    with torch.no_grad():
        output = copy.deepcopy(module).eval()(*leaves(x))
    scores, classes = output.numel() / torch.as_tensor(y).numel(), int(task.targets.max()) + 1
    if task.classifies and max(scores, 2) < classes:
        raise OptionError(
            f"The model gives {scores:g} score(s) per label, and there are {classes} classes. "
            "Give one per class or, for a quantity, pass --regression."
        )
    if not task.classifies and scores != 1:
        raise OptionError(f"The label is a quantity, but the model gives {scores:g} values for it.")


def _default_model(task: _Task, private: bool) -> tuple[nn.Module, nn.Module]:
    reader = task.data._reader
    features = Features(checked(task.data.get_data_specs()).input_shapes or [])
    picked = np.random.default_rng(0).permutation(len(reader))[:_ROWS_FOR_SCALING]
    chunks = np.array_split(picked, -(-len(picked) // 64))
    example = torch.cat([features(*leaves(reader.read(chunk)[0])) for chunk in chunks])
    scaled = "Features" if task.classifies else "Features and the target"
    uncovered = ", and ε does not cover that" * private
    print(f"{scaled} are scaled by statistics of the pooled data{uncovered}.")
    if not task.classifies:
        print("The label is a quantity: the loss is squared error, 1 for guessing the mean.")
        return DefaultModel(features, example, 1, private), SquaredError(task.targets)
    if task.targets.min() < 0:
        raise OptionError("Classes must be numbered from 0. Renumber them, or pass --regression.")
    outputs = max(int(task.targets.max()) + 1, len(reader.class_names), 2)
    print(f"The label is a class, one of {len(task.names)}. For a quantity, pass --regression.")
    return DefaultModel(features, example, outputs, private), ClassError()


def _train(
    task: _Task,
    module: nn.Module,
    loss: nn.Module,
    sites: Sites,
    training: Training,
    plot: Path | None,
) -> None:
    parts = _share_out(task, sites)
    private = training.epsilon is not None
    smallest = min(len(train) for train, _ in parts.values())
    # Larger batches drown less in noise.
    usual = max(32, min(smallest // 5, 512)) if private else 32
    training.batch_size = training.batch_size or min(usual, smallest)
    if training.learning_rate is None:
        training.learning_rate = 0.5 if private else 0.1
    clients = {
        name: tuple(task.data._over(task.rows._view(indices)) for indices in pair)
        for name, pair in parts.items()
    }
    print(
        f"A server and {len(clients)} clients train on loopback, in Poisson batches of "
        f"{training.batch_size}.\n",
        flush=True,
    )
    history = simulate(module, loss, clients, **dataclasses.asdict(training))
    last = history[-1]
    score = (
        f"loss {last['loss']:.4f}"
        if last["accuracy"] is None
        else f"accuracy {last['accuracy']:.1%}"
    )
    budget = f", at ε={last['epsilon']:.2f} and δ={training.delta:g} per client" if private else ""
    print(f"\nFinal held-out {score}{budget}.")
    if plot is not None:
        from ..display.plot import plot_run

        counts = {
            n: np.bincount(task.codes[t], minlength=len(task.names)) for n, (t, _) in parts.items()
        }
        plot_run(history, counts, task.names, plot)
        print(f"Wrote {printable(str(plot))}.")


def _share_out(task: _Task, sites: Sites) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each client's training and validation rows."""
    if sites.scheme == "column" and sites.by is None:
        raise OptionError("--partition column needs --by, the field that names each row's site.")
    source = task.rows._source
    by = task.codes if sites.by is None else sites.by
    shares = partition(source, sites.clients, sites.scheme, by, sites.alpha, sites.seed)
    parts = {}
    for number, share in enumerate(shares, start=1):
        if len(share) < 2:
            raise OptionError(
                f"client-{number} has one sample, and needs two. Lower --clients, or raise --alpha."
            )
        held = max(1, round(len(share) * VALIDATION_SHARE))
        share = np.random.default_rng(sites.seed).permutation(share)
        parts[f"client-{number}"] = share[held:], share[:held]
    return parts
