"""A private step beside a plain one and Opacus's, on the models that people train."""

import copy
import itertools
import resource

import torch
import transformers
from opacus.layers import DPGRU, DPLSTM
from torch import nn
from torch.utils.data import TensorDataset

from .harness import Result, in_fresh_process, seconds, status_bytes
from .privacy import opacus_step, trainer_step


class Block(nn.Module):
    def __init__(self, inner, outer, stride):
        super().__init__()
        self.main = nn.Sequential(
            *normed(inner, outer, 3, stride), nn.ReLU(), *normed(outer, outer, 3, 1)
        )
        self.skip = nn.Sequential(*normed(inner, outer, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def normed(inner, outer, size, stride):
    return nn.Conv2d(inner, outer, size, stride, size // 2, bias=False), nn.GroupNorm(32, outer)


def resnet(small_stem):
    """ImageNet's stem shrinks a picture fourfold, and the usual one for CIFAR does not."""
    stem = normed(3, 64, 3, 1) if small_stem else (*normed(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1))
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Block(a, b, b // a) for a, b in zip(widths, widths[1:], strict=False)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*stem, nn.ReLU(), *blocks, *head), torch.randn(64, 3, 32, 32)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.out = kind(32, 128, batch_first=True), nn.Linear(128, 2)

    def forward(self, x):
        return self.out(self.rnn(x)[0][:, -1])


class UNet(nn.Module):
    """Each level halves the picture, and a transposed convolution doubles it again."""

    def __init__(self, axes, widths):
        super().__init__()
        conv, up, pool = (getattr(nn, f"{n}{axes}d") for n in ("Conv", "ConvTranspose", "MaxPool"))

        def twice(inner, outer):
            return nn.Sequential(
                *(conv(inner, outer, 3, padding=1), nn.GroupNorm(4, outer), nn.ReLU()),
                *(conv(outer, outer, 3, padding=1), nn.GroupNorm(4, outer), nn.ReLU()),
            )

        levels = list(itertools.pairwise(widths))
        self.first, self.last = twice(1, widths[0]), conv(widths[0], 2, 1)
        self.down = nn.ModuleList(nn.Sequential(pool(2), twice(a, b)) for a, b in levels)
        self.up = nn.ModuleList(up(b, a, 2, 2) for a, b in reversed(levels))
        self.merge = nn.ModuleList(twice(b, a) for a, b in reversed(levels))

    def forward(self, x):
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.last(x)


def unet(axes):
    if axes == 2:
        return UNet(2, [16, 32, 64, 128]), torch.randn(16, 1, 64, 64)
    return UNet(3, [8, 16, 32, 64]), torch.randn(4, 1, 32, 32, 32)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
        self.embed, self.encoder = nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 3)
        self.out = nn.Linear(128, 2)

    def forward(self, ids):
        return self.out(self.encoder(self.embed(ids)).mean(dim=1))


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(768, 8, bias=False)
        self.up = nn.Linear(8, 768, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


class Text(nn.Module):
    """Padding has the id 0. Opacus needs positions that have the batch axis."""

    def __init__(self, lora):
        super().__init__()
        self.bert = transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig()
        )
        self.bert.distilbert.requires_grad_(not lora)
        for layer in self.bert.distilbert.transformer.layer if lora else ():
            layer.attention.q_lin = LowRank(layer.attention.q_lin)
            layer.attention.v_lin = LowRank(layer.attention.v_lin)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
        return self.bert(ids, attention_mask=ids != 0, position_ids=positions).logits


def text(lora):
    real = torch.arange(64) < torch.randint(32, 65, (16, 1))
    return Text(lora), torch.randint(1, 30000, (16, 64)) * real


def plain_step(module, x, y):
    def step():
        module.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()

    return step


def compare(work, module, x, target, modes, for_opacus=None, repeats=3, label_shape=()):
    y = torch.randint(2, (len(x), *label_shape))
    jobs = {
        "ours": trainer_step(copy.deepcopy(module), TensorDataset(x, y), len(x)),
        "plain": plain_step(module, x, y),
    }
    jobs |= {mode: opacus_step(mode, for_opacus or module, x, y) for mode in modes}
    ours, plain, *theirs = seconds(jobs, repeats).values()
    yield Result(f"a private step, {work}", "time ÷ a plain step's", ours / plain, at_most=target)
    if theirs:
        yield Result(f"a private step, {work}", "time ÷ Opacus's", ours / min(theirs), at_most=1)


def resnets():
    yield from compare("ResNet-18", *resnet(False), 1.75, ["ghost", "ew"])
    yield from compare("ResNet-18 with CIFAR's stem", *resnet(True), 2.2, ["ghost", "ew"])


def recurrent():
    for ours, theirs, target in [(nn.LSTM, DPLSTM, 2), (nn.GRU, DPGRU, 4)]:
        x, work = torch.randn(64, 48, 32), f"`nn.{ours.__name__}`"
        # Ghost clipping is wrong for a weight that is used more than once.
        yield from compare(work, Recurrent(ours), x, target, ["hooks"], Recurrent(theirs), 10)


def unets():
    for axes in (2, 3):
        module, x = unet(axes)
        yield from compare(f"a {axes}-D U-Net", module, x, 1.7, [], label_shape=x.shape[2:])


def encoder():
    ids = torch.randint(1000, (64, 48))
    yield from compare("a small `nn.TransformerEncoder`", Encoder(), ids, 1.5, [], repeats=5)


def distilbert():
    yield from compare("DistilBERT", *text(False), 2.5, ["ghost"])
    yield from compare("DistilBERT with LoRA", *text(True), 1.5, ["ghost", "hooks"])


def peak_megabytes(private, batch):
    torch.set_num_threads(1)
    module, x, y = resnet(False)[0], torch.randn(batch, 3, 32, 32), torch.randint(2, (batch,))
    before = status_bytes("VmRSS")
    (trainer_step(module, TensorDataset(x, y), batch) if private else plain_step(module, x, y))()
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def memory():
    for batch in (64, 1024):
        ours, plain = (in_fresh_process(peak_megabytes, private, batch) for private in (1, 0))
        work = f"a private step, ResNet-18, batch {batch}"
        yield Result(work, "added peak memory, MB", ours)
        yield Result(work, "added peak memory ÷ a plain step's", ours / plain)


BENCHMARKS = [resnets, recurrent, unets, encoder, distilbert, memory]
