"""Each fast path against a plain loop, over generated layers and shapes, per row and per person."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from test_dp_gradients import Net, clipper
from torch import nn
from torch.utils import checkpoint

from declearn_torchdata.privacy.sgd import gradients
from declearn_torchdata.privacy.sgd.clipping import ClippedSum, Method
from declearn_torchdata.privacy.sgd.layers import convolution, linear
from declearn_torchdata.privacy.sgd.method_choice import fastest_exact
from declearn_torchdata.privacy.sgd.sample_loss import Rows, SampleLoss

ROWS = 6
flags, small = st.booleans(), st.integers(1, 3)
quick = settings(max_examples=40)


class Loss(nn.Module):
    def forward(self, output, y):
        flat = output.flatten(1)
        return (flat * torch.linspace(-1, 2, flat.shape[1]) + y[:, None]).square().mean(1)


def check(model, *inputs, looped=(), frozen=None):
    """No fallback stands behind `vectorised`, so a rule that fails cannot hide."""
    model = model.double()
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    parameters = list(model.parameters())
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(0.1 * torch.randn_like(parameter))
    if frozen is not None and len(parameters) > 1:
        parameters[frozen % len(parameters)].requires_grad = False
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    y, each = torch.randn(ROWS).double(), []
    for i in range(ROWS):
        loss = Loss()(model(*(x[i : i + 1] for x in inputs)), y[i : i + 1]).sum()
        found = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
        each.append(torch.cat([part.flatten() for part in found]))
    for sizes in ([1] * ROWS, [1, 3, 2]):
        means = torch.stack([part.mean(0) for part in torch.stack(each).split(sizes)])
        clip = float(means.norm(dim=1).median()) or 1  # so that only some are clipped
        expected = (clip / means.norm(dim=1)).clamp(max=1) @ means
        fast = ClippedSum(SampleLoss(model, Loss()), clip, Method.TAPPED, looped)
        found = fast.vectorised(Rows(inputs, y, None), np.array(sizes))
        found = torch.cat([found[name].flatten() for name in trainable])
        torch.testing.assert_close(found, expected, atol=1e-4 * clip + 1e-10, rtol=1e-4)


@contextlib.contextmanager
def kept_as_factors(choice):
    with pytest.MonkeyPatch.context() as patch:
        for module in (gradients, convolution):
            patch.setattr(module, "keeps_factors", lambda *_: choice)
        patch.setattr(linear, "_COST_OF_AN_ENTRY", np.inf if choice else 0)
        yield


frozen_ones = st.none() | st.integers(0, 20)


@quick
@given(st.lists(small, max_size=2), st.integers(1, 9), flags, flags, flags, frozen_ones)
def test_linear(positions, width, bias, reused, factors, frozen):
    layer = nn.Linear(width, width, bias)
    model = nn.Sequential(layer, nn.ELU(inplace=True), layer if reused else nn.Linear(width, 2))
    with kept_as_factors(factors):
        check(model, torch.randn(ROWS, *positions, width), frozen=frozen)


@settings(max_examples=90)
@given(st.data(), small, st.integers(1, 2), flags, flags, flags, frozen_ones)
def test_convolutions(data, axes, groups, bias, factors, several_images, frozen):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    padding = data.draw(st.sampled_from(["same", "valid", per_axis(0, 2)]))
    layer = getattr(nn, f"Conv{axes}d")(
        2 * groups,
        groups * data.draw(small | st.just(96)),
        per_axis(1, 3),
        1 if padding == "same" else per_axis(1, 3),
        padding,
        per_axis(1, 2),
        groups,
        bias,
        data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    model = Net(
        lambda m, x: m.layer(x.flatten(0, 1)).relu_().unflatten(0, x.shape[:2]), layer=layer
    )
    with kept_as_factors(factors), warnings.catch_warnings(action="ignore"):
        check(
            model, torch.randn(ROWS, 1 + several_images, 2 * groups, *per_axis(5, 6)), frozen=frozen
        )


@quick
@given(st.data(), small, st.integers(1, 2), flags, flags, frozen_ones)
def test_transposed_convolutions(data, axes, groups, bias, factors, frozen):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    stride, dilation = per_axis(1, 3), per_axis(1, 2)
    extra = [
        data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
    ]
    inner, size = groups * data.draw(small | st.just(96)), per_axis(1, 3)
    layer = getattr(nn, f"ConvTranspose{axes}d")(
        inner, 2 * groups, size, stride, per_axis(0, 1), extra, groups, bias, dilation
    )
    with kept_as_factors(factors), warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(layer, nn.ELU(inplace=True))
        check(model, torch.randn(ROWS, inner, *per_axis(3, 4)), frozen=frozen)


@quick
@given(st.lists(small, max_size=2), small, flags, frozen_ones)
def test_norms(space, groups, bias, frozen):
    shape = [3 * groups, *space]
    norms = nn.GroupNorm(groups, shape[0]), nn.ELU(True), nn.LayerNorm(shape[-2:], bias=bias)
    check(nn.Sequential(*norms), torch.randn(ROWS, *shape), frozen=frozen)


@settings(max_examples=60)
@given(st.sampled_from(["LSTM", "GRU", "tanh", "relu", "projected"]), st.data(), frozen_ones)
def test_recurrence(kind, data, frozen):
    options = {name: data.draw(flags) for name in ("bias", "batch_first", "bidirectional")}
    options |= {"nonlinearity": kind} if kind in ("tanh", "relu") else {}
    options |= {"proj_size": 2} if kind == "projected" else {}
    layer = {"LSTM": nn.LSTM, "projected": nn.LSTM, "GRU": nn.GRU}.get(kind, nn.RNN)
    rnn, again = layer(3, 4, data.draw(st.integers(1, 2)), **options), data.draw(flags)

    def forward(m, x):
        sequences = x.flatten(0, 1) if rnn.batch_first else x.flatten(0, 1).transpose(0, 1)
        output, state = m.rnn(sequences)
        output, state = m.rnn(sequences, state) if again else (output, state)
        return torch.cat([part.flatten() for part in (output, *state)])[None]

    x = torch.randn(ROWS, data.draw(st.integers(1, 2)), data.draw(small), 3)
    with kept_as_factors(data.draw(flags)), warnings.catch_warnings(action="ignore"):
        check(Net(forward, rnn=rnn), x, frozen=frozen)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind, bias):
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state[0] if kind is nn.LSTMCell else state

    check(Net(forward, cell=kind(3, 9, bias)), torch.randn(ROWS, 4, 3))


@settings(max_examples=60)
@given(st.sampled_from(["self", "cross", "narrow"]), st.data(), frozen_ones)
def test_attention(kind, data, frozen):
    bias, weights, average, padded, extra = (data.draw(flags) for _ in range(5))
    heads, width = data.draw(st.integers(1, 2)), 2 if kind == "narrow" else 4
    options = {"kdim": width, "vdim": width, "add_bias_kv": extra and kind == "cross"}
    layer = nn.MultiheadAttention(4, heads, bias=bias, batch_first=True, **options)
    hidden = torch.ones(3, 3, dtype=torch.bool).triu(1)
    mask = data.draw(st.sampled_from([None, hidden, hidden.expand(heads, 3, 3)]))

    def forward(m, x, other, padding):
        keys = x if kind == "self" else other
        masks = padding if padded else None, weights, mask, average
        output, attention = m.layer(x, keys, keys, *masks)
        return torch.cat([output.flatten(1), attention.flatten(1)], 1) if weights else output

    padding = torch.arange(3) >= torch.randint(1, 4, (ROWS, 1))
    inputs = torch.randn(ROWS, 3, 4), torch.randn(ROWS, 3, width), padding
    with kept_as_factors(data.draw(flags)):
        check(Net(forward, layer=layer), *inputs, frozen=frozen)


@quick
@given(st.integers(2, 9), small, st.none() | st.integers(-1, 1), flags, flags, flags)
def test_embeddings_and_tied_weights(words, length, padding, tied, used_outside, factors):
    embed, out = nn.Embedding(words, 4, padding), nn.Linear(4, words)
    assume(tied or not used_outside)
    out.weight = embed.weight if tied else out.weight

    def forward(m, ids):
        scores = m.out((m.embed(ids) * m.embed(ids.flip(1))).tanh())
        return scores + m.embed.weight.sum(1) if used_outside else scores

    with kept_as_factors(factors):
        check(Net(forward, embed=embed, out=out), torch.randint(words, (ROWS, length)))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("options", [{}, {"weight": torch.arange(1.0, 4).double()}])
def test_cross_entropy(reduction, options):
    def forward(m, x, labels):
        scores = m.a(x).mT
        return F.cross_entropy(scores, labels, ignore_index=1, reduction=reduction, **options)[
            None, None
        ]

    labels = torch.randint(3, (ROWS, 4)).index_fill_(1, torch.tensor(0), 2)
    check(Net(forward, a=nn.Linear(2, 3)), torch.randn(ROWS, 4, 2), labels)


class Gate(nn.Module):
    """It branches on the data, which vmap cannot."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x, scale=1):
        return {"out": self.inner(x) * scale if x.sum() > 0 else x}


def gated():
    layers = {"first": nn.Linear(4, 4), "gate": Gate(), "last": nn.Linear(4, 2)}
    return Net(lambda m, x: m.last(m.gate(m.first(x), scale=2)["out"]), **layers)


def test_an_unusual_layer_is_looped_alone_and_named_once():
    model, x = gated(), torch.randn(ROWS, 4)
    with pytest.warns(UserWarning) as caught:
        chosen = clipper(model, Loss(), ([x], torch.zeros(ROWS), None))
        chosen(Rows([x], torch.zeros(ROWS), None))
    assert [str(one.message).split(" cannot")[0] for one in caught] == ["Gate at 'gate'"]
    assert chosen.method is Method.TAPPED and "forward" not in vars(model.gate)
    check(model, x, looped=chosen.looped)


def chosen_for(model, *inputs):
    with warnings.catch_warnings(action="ignore"):
        return clipper(model, Loss(), (list(inputs), torch.zeros(len(inputs[0])), None))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_keeps_the_fast_path_and_leaves_no_trace(reentrant):
    def block(m, x):
        m.seen = m.seen + x.detach().sum()
        return m.inner(x).tanh()

    def forward(m, x):
        hidden = m.first(x.requires_grad_())
        return checkpoint.checkpoint(block, m, hidden, use_reentrant=reentrant)

    model = Net(forward, first=nn.Linear(4, 4), inner=nn.Linear(4, 2))
    model.register_buffer("seen", torch.zeros(()))
    rows, own = Rows([torch.randn(ROWS, 4)], torch.randn(ROWS), None), dict(vars(checkpoint))
    plain = nn.Sequential(model.first, model.inner, nn.Tanh())
    expected = ClippedSum(SampleLoss(plain, Loss()), 0.5, Method.LOOP)(rows)
    fast, loop = (
        ClippedSum(SampleLoss(model, Loss()), 0.5, how) for how in (Method.TAPPED, Method.LOOP)
    )
    torch.testing.assert_close([*loop(rows).values()], [*expected.values()])
    assert model.seen == 0
    torch.testing.assert_close([*fast.vectorised(rows).values()], [*expected.values()])
    assert own.items() <= vars(checkpoint).items()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_hugging_face_model_with_checkpointing(reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layers": 1, "dim": 8, "hidden_dim": 8, "n_heads": 2, "vocab_size": 30}
    bert = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    bert.gradient_checkpointing_enable({"use_reentrant": reentrant})
    bert.enable_input_require_grads()
    bert.distilbert.embeddings.requires_grad_(False)
    chosen = chosen_for(Net(lambda m, x: m.bert(x).logits, bert=bert), torch.ones(ROWS, 4).long())
    assert chosen.method is Method.TAPPED and not chosen.looped


class AsOnCuda(nn.LSTM):
    """It fails on the CPU wherever cuDNN would."""

    def flatten_parameters(self):
        if torch.backends.cudnn.enabled:
            self._flat_weights[0].data_ptr()

    def forward(self, x):
        assert self.training or not torch.backends.cudnn.enabled
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        (AsOnCuda, "cpu"),
        *(pytest.param(k, "cuda", marks=pytest.mark.gpu) for k in (nn.LSTM, nn.GRU)),
    ],
)
def test_cudnn_sends_no_recurrent_layer_to_the_loop(kind, device):
    def forward(m, x):
        m.rnn.flatten_parameters()
        return m.drop(m.rnn(x)[0][:, -1])

    model = Net(forward, rnn=kind(3, 4, batch_first=True), drop=nn.Dropout()).to(device)
    trial = Rows([torch.randn(ROWS, 5, 3, device=device)], torch.randn(ROWS, device=device), None)
    chosen = fastest_exact(SampleLoss(model, Loss()), 1, trial)
    assert chosen.method is Method.TAPPED and not chosen.looped
    assert torch.backends.cudnn.enabled and "forward" not in vars(model.rnn)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrence_under_autocast(kind):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=kind(3, 8, batch_first=True))
    rows = Rows([torch.randn(ROWS, 4, 3)], torch.randn(ROWS), None)
    fast = ClippedSum(SampleLoss(model, Loss()), 1, Method.TAPPED)
    expected = fast.vectorised(rows)
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast.vectorised(rows), expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("way", ["attribute", "closure", "hook"])
def test_a_looped_layer_passes_nothing_round_its_output(way):
    """The term is too small for a comparison with the loop to notice."""
    kept = {}

    def inner(m, x):
        hidden = m.linear(x) * (1 if x.sum() > 0 else 2)
        if way != "hook":
            (vars(m) if way == "attribute" else kept)["extra"] = hidden
        return hidden

    def outer(m, x):
        output = m.last(m.gate(x))
        return output + 1e-4 * (vars(m.gate) if way == "attribute" else kept)["extra"].sum()

    model = Net(outer, gate=Net(inner, linear=nn.Linear(4, 4)), last=nn.Linear(4, 2))
    if way == "hook":
        model.gate.linear.register_forward_hook(lambda *call: kept.update(extra=call[2]))
    fast = ClippedSum(SampleLoss(model, Loss()), 1, Method.TAPPED, [model.gate])
    with pytest.raises(RuntimeError, match="rest of the model|for all to use"):
        fast.vectorised(Rows([torch.randn(ROWS, 4)], torch.zeros(ROWS), None))


def test_a_hook_on_an_activation_is_not_skipped():
    def forward(m, x):
        if (hidden := m.a(x)).requires_grad:
            hidden.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3))
        return hidden

    assert chosen_for(Net(forward, a=nn.Linear(4, 2)), torch.randn(ROWS, 4)).method is Method.LOOP


@pytest.mark.parametrize("draw", [lambda m: m.rng.random(), lambda _: np.random.rand()])
def test_a_draw_outside_torch_is_never_shared(draw):
    model = Net(lambda m, x: m.a(x) * (draw(m) - 0.5), a=nn.Linear(4, 2))
    model.rng = np.random.default_rng(0)
    fast = ClippedSum(SampleLoss(model, Loss()), 1, Method.TAPPED)
    with pytest.warns(UserWarning, match="outside torch"):
        fast(Rows([torch.ones(ROWS, 4)], torch.zeros(ROWS), None))
    assert fast.method is Method.LOOP


@pytest.mark.parametrize("stray", [-1, 5])
def test_a_stray_id_reaches_no_other_sample(stray):
    model = Net(
        lambda m, ids: F.embedding(ids, F.normalize(m.table.weight)), table=nn.Embedding(5, 3)
    )
    rows, errors = Rows([torch.randint(5, (ROWS, 2))], torch.zeros(ROWS), None), []
    rows.inputs[0][2] = stray
    fast = ClippedSum(SampleLoss(model, Loss()), 0.1, Method.TAPPED)
    fast.on_error = errors.append
    with pytest.warns(UserWarning, match="On some samples"):
        torch.testing.assert_close(fast(rows), fast(rows.pick([0, 1, 3, 4, 5])))
    assert len(errors) == 1


def test_the_sum_is_never_rounded_to_half_precision():
    rows = Rows([torch.ones(ROWS, 4)], torch.ones(ROWS), None)
    with torch.autocast("cpu"):
        totals = [ClippedSum(SampleLoss(nn.Linear(4, 2), Loss()), 1, m)(rows) for m in Method]
    half = ClippedSum(SampleLoss(nn.Linear(4, 2).bfloat16(), Loss()), 1, Method.TAPPED)
    shapes = [Rows([torch.ones(1, n, 4).bfloat16()], torch.ones(1), None) for n in (1, 2)]
    totals.append(half.of_units([(one, np.array([0])) for one in shapes]))
    assert {value.dtype for total in totals for value in total.values()} == {torch.float32}


@pytest.mark.parametrize("factors", [True, False])
def test_a_transposed_weight(factors):
    model = Net(lambda m, x: torch.addmm(m.a.bias, x[0], m.a.weight)[None], a=nn.Linear(4, 4))
    with kept_as_factors(factors):
        check(model, torch.randn(ROWS, 3, 4))


def test_samples_follow_their_own_sides_of_a_branch_on_a_mask():
    model = Net(
        lambda m, x, mask: m.a(x) if (mask != 0).all() else m.b(x).tanh(),
        a=nn.Linear(4, 2),
        b=nn.Linear(4, 2),
    )
    check(
        model, torch.randn(ROWS, 4), torch.tensor([[1, 1], [1, 0], [1, 1], [1, 0], [0, 0], [1, 0]])
    )


@pytest.mark.parametrize(
    "condition",
    [
        lambda mask: (mask * torch.randint(2, (1,))).any(),
        lambda mask: mask.clone().bernoulli_(0.5).any(),
        lambda mask: [mask[:, :1].copy_(torch.randint(2, (1, 1))), mask.all()][1],
    ],
)
def test_a_random_branch_is_never_run_together(condition):
    model = Net(lambda m, x, mask: m.a(x) * (2 if condition(mask) else 1), a=nn.Linear(4, 2))
    rows = Rows([torch.randn(ROWS, 4), torch.ones(ROWS, 2).long()], torch.zeros(ROWS), None)
    with pytest.raises(RuntimeError, match="data-dependent control flow"):
        ClippedSum(SampleLoss(model, Loss()), 1, Method.TAPPED).vectorised(rows)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_hugging_face_model_with_tied_weights_and_a_mask(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layers": 1, "dim": 16, "hidden_dim": 16, "n_heads": 2, "vocab_size": 30}
    config = transformers.DistilBertConfig(
        **sizes, dropout=0, attention_dropout=0, attn_implementation=attention
    )
    model = Net(lambda m, *x: m.bert(*x).logits, bert=transformers.DistilBertForMaskedLM(config))
    mask = torch.arange(4) < torch.tensor([[4], [2], [3], [3], [4], [1]])
    check(model.train(), torch.randint(1, 30, (ROWS, 4)), mask.long())


@pytest.mark.parametrize("kind", ["convolution", "recurrence", "attention"])
def test_a_sample_that_is_not_finite_spoils_no_other(kind):
    layer, forward = {
        "convolution": (nn.Conv1d(4, 32, 3), lambda m, x: F.group_norm(m.layer(x), 2)),
        "recurrence": (nn.GRU(4, 8, batch_first=True), lambda m, x: m.layer(x)[0]),
        "attention": (
            nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True),
            lambda m, x: m.layer(x),
        ),
    }[kind]
    rows = Rows([torch.randn(ROWS, 4, 4)], torch.zeros(ROWS), None)
    rows.inputs[0][0, 0, 0] = torch.nan
    fast = ClippedSum(SampleLoss(Net(forward, layer=layer), Loss()), 0.1, Method.TAPPED)
    torch.testing.assert_close(fast.vectorised(rows), fast.vectorised(rows.pick(slice(1, None))))
