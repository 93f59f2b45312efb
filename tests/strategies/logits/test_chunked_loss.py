import copy
import warnings
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem import ChunkedLoss
from tests import architectures
from tests.architectures import own_loss, tokens
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    flat,
    peak_of,
    sgd,
    tiny_model,
    train,
    train_plainly,
    training_peak,
)

CLASSES = 11
CHUNKED = [ChunkedLoss(5)]
# In models this small the weights dominate, but logits that are computed whole must still fail a test.
pytestmark = pytest.mark.filterwarnings("ignore:.*saves next to nothing. it frees:lowmem.LowmemWarning")


def language_model(classes=CLASSES, width=6, bias=True, tied=False, dtype=torch.float64):
    model = nn.Sequential(
        nn.Embedding(classes, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, classes, bias)
    )
    if tied:
        model[-1].weight = model[0].weight
    return model.to(dtype)


def text(samples=4, length=7, classes=CLASSES):
    ids = torch.randint(classes, (samples, length))
    lengths = torch.randint(2, length + 1, (samples, 1))
    return ids, ids.roll(1).masked_fill(torch.arange(length) >= lengths, -100)


def token_loss(logits, labels, **settings):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **settings)


def through(loss_fn):
    return lambda model, batch: loss_fn(model(batch[0]), batch[1])


def gradients(model, strategies, run):
    model = copy.deepcopy(model)
    with lowmem.apply(model, strategies):
        loss = run(model)
        loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters()]


def assert_same_gradients(model, run, strategies=CHUNKED, tolerance=1e-11):
    found, expected = gradients(model, strategies, run), gradients(model, [], run)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@given(
    chunk_size=st.integers(1, 27),
    bias=st.booleans(),
    tied=st.booleans(),
    frozen=st.sampled_from([None, 0, -1, slice(3)]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    smoothing=st.sampled_from([0.0, 0.0, 0.2]),
    weighted=st.booleans(),
    ignored=st.sampled_from([-100, 3]),
    seed=st.integers(0, 99),
)
def test_any_cross_entropy_gives_the_plain_gradients(
    chunk_size, bias, tied, frozen, reduction, smoothing, weighted, ignored, seed
):
    torch.manual_seed(seed)
    model, (ids, labels) = language_model(bias=bias, tied=tied and not isinstance(frozen, slice)), text()
    if frozen is not None:
        model[frozen].requires_grad_(False)
    criterion = nn.CrossEntropyLoss(
        torch.rand(CLASSES).double() if weighted else None,
        ignore_index=ignored,
        reduction=reduction,
        label_smoothing=smoothing,
    )
    labels, shares = labels.masked_fill(labels < 0, ignored), torch.rand(4, 7)

    def run(model):
        return (criterion(model(ids).transpose(1, 2), labels) * shares).sum()

    assert_same_gradients(model, run, [ChunkedLoss(chunk_size)])


def two_losses(logits, labels):
    return token_loss(logits, labels) + token_loss(logits[:, :-2], labels[:, 2:])


def sequence_scores(logits, labels):
    scores = logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None]).squeeze(-1)
    return F.logsigmoid((scores * (labels >= 0)).sum(1)).mean()


def scaled_in_place(logits, labels):
    logits /= 3
    return token_loss(logits.tanh_(), labels)


def with_accuracy(logits, labels):
    return token_loss(logits, labels) * (1 + (logits.detach().argmax(dim=-1) == labels).sum())


BANNED = torch.arange(CLASSES) == 10
IN_CHUNKS = {
    "shift": lambda x, y: F.cross_entropy(x[..., :-1, :].contiguous().view(-1, CLASSES), y[:, 1:].flatten()),
    "mask": lambda x, y: F.cross_entropy(input=x[y >= 0], target=y[y >= 0]),
    "time first": lambda x, y: token_loss(x.permute(1, 0, 2), y.T),
    "classes first": lambda x, y: F.cross_entropy(x.reshape(28, -1).T.unsqueeze(0), y.view(1, 28)),
    "picked rows": lambda x, y: F.cross_entropy(x[[0, 2], torch.tensor([1, 0])], y[[0, 2], [1, 0]]),
    "one row": lambda x, y: F.cross_entropy(x[0, 0], y[0, 0]),
    "each sample": lambda x, y: torch.stack(list(map(F.cross_entropy, x, y))).mean(),
    "halves": lambda x, y: token_loss(x.chunk(2)[1], y[2:]),
    "padded vocabulary": lambda x, y: token_loss(x[..., :9], y.clamp(max=8)),
    "soft cap": lambda x, y: token_loss(0.5 * torch.tanh(x / 0.5), y),
    "class bias": lambda x, y: token_loss(torch.arange(CLASSES)[None] - x, y),
    "banned class": lambda x, y: token_loss(x.masked_fill(BANNED, -torch.inf), y.clamp(max=9)),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x, dim=2).flatten(0, 1), y.flatten()),
    "soft targets": lambda x, y: F.cross_entropy(x.mT, F.one_hot(y % CLASSES, CLASSES).mT * 0.9 + 0.01),
    "squares": lambda x, y: x.square().mean(),
    "scale for each row": lambda x, y: token_loss(x * (y > 3)[..., None], y),
    "z-loss": lambda x, y: token_loss(x, y) + x.logsumexp(-1).square().mean(),
    "all masked": lambda x, y: token_loss(x, torch.full_like(y, -100)),
    "all masked, smoothed": lambda x, y: token_loss(x, torch.full_like(y, -100), label_smoothing=0.1),
    **{loss.__name__: loss for loss in (two_losses, sequence_scores, scaled_in_place, with_accuracy)},
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def changed_through_a_view(logits, labels):
    before, rows = logits * 2, logits.view(-1, CLASSES)
    rows[:, 0] = 5.0
    return token_loss(logits, labels) + token_loss(before, labels)


def hooked(logits, labels):
    logits.register_hook(lambda gradient: gradient * 3)
    return token_loss(Reversed.apply(logits), labels)


def changed_then_reversed(logits, labels):
    logits[0] *= 2
    return token_loss(Reversed.apply(logits), labels)


WHOLE = {
    "sorted": lambda x, y: x.sort().values[..., 1:].mean(),
    "after the loss": lambda x, y: token_loss(x, y) + x.std(),
    "over samples": lambda x, y: token_loss(x.log_softmax(0), y),
    "other classes": lambda x, y: F.cross_entropy(x, x.new_zeros(4, CLASSES, dtype=torch.long)),
    "across rows": lambda x, y: F.cross_entropy(x.view(-1, 7), y.new_ones(4 * CLASSES)),
    "added in place": lambda x, y: x.new_ones(CLASSES).add_(x[0, 0]).sum(),
    "joined": lambda x, y: token_loss(torch.cat([x, x * 2]), torch.cat([y, y])),
    "custom function": lambda x, y: token_loss(Reversed.apply(x.mT * 2).mT, y),
    "in a checkpoint": lambda x, y: checkpoint(token_loss, x, y, use_reentrant=False),
    "in a reentrant checkpoint": lambda x, y: checkpoint(token_loss, x, y, use_reentrant=True),
    **{loss.__name__: loss for loss in (changed_through_a_view, hooked, changed_then_reversed)},
}


@pytest.mark.parametrize("name", IN_CHUNKS)
def test_follows_what_is_done_to_the_logits(name):
    ids, labels = text()
    assert_same_gradients(language_model(tied=True), lambda model: IN_CHUNKS[name](model(ids), labels))


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_is_right_and_warns_once(name):
    with pytest.warns(lowmem.LowmemWarning) as caught:
        assert_trains_as_plain(language_model(tied=True), CHUNKED, [text()] * 2, through(WHOLE[name]), 1e-11)
    assert ["computed whole" in str(each.message) for each in caught] == [True]


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(6, CLASSES, bias=False)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.shift = nn.Parameter(torch.randn(CLASSES))

    def forward(self, x):
        return F.linear(x, F.normalize(self.weight)) / self.temperature + self.shift


@pytest.mark.parametrize("head", [Tempered, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 11))])
def test_heads_with_a_forward_and_weights_of_their_own(head):
    model = language_model()
    model[-1] = head().double()
    assert_trains_as_plain(model, CHUNKED, [text()] * 2, through(token_loss), 1e-11)


class TiedByHand(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.body, self.product = language_model()[:-1], product

    def forward(self, ids):
        return self.product(self.body(ids), self.body[0].weight)


@pytest.mark.parametrize("product", [F.linear, lambda hidden, table: hidden @ table.T])
@pytest.mark.parametrize("others", [[], [lowmem.CheckpointSequential(2)]], ids=repr)
@pytest.mark.filterwarnings("ignore:Checkpoint.*saves next to nothing")
def test_a_product_with_the_embedding_is_a_head(product, others):
    model = TiedByHand(product)
    with lowmem.apply(model, [*CHUNKED, *others]):
        assert type(model(text()[0])) is not torch.Tensor
    assert_trains_as_plain(model, [*CHUNKED, *others], [text()] * 2, through(token_loss), 1e-11)


@pytest.mark.parametrize("change", [None, 0, 1])
def test_two_layers_add_up(change):
    model, (ids, labels) = nn.ModuleList([language_model(), language_model(width=3)]), text()

    def run(model):
        parts = [model[0](ids), model[1](ids).tanh() * 2]
        logits = parts[0] + parts[1]
        if change is not None:
            parts[change][0] = 0
        return IN_CHUNKS["shift"](logits, labels)

    with nullcontext() if change is None else pytest.warns(lowmem.LowmemWarning, match="computed whole"):
        assert_same_gradients(model, run)


def gemma():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Gemma2Config(vocab_size=50, final_logit_softcapping=0.1, **sizes, **heads)
    return transformers.Gemma2ForCausalLM(config)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=50, d_model=16, **sizes)
    )
    model.final_logits_bias.normal_()
    return model


def lora_on_the_head():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(architectures.llama(), config)


def lora_with_trained_head():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(architectures.llama(), config)


@pytest.mark.parametrize(
    "build",
    [getattr(architectures, name) for name in ("gpt2", "llama", "bert", "t5", "lora")]
    + [gemma, bart, lora_on_the_head, lora_with_trained_head],
)
def test_transformers_models(build):
    assert_trains_as_plain(build().train(), CHUNKED, [tokens()] * 2, own_loss, 1e-5)


def test_an_adapter_on_a_frozen_model_saves_with_a_loss_outside_it():
    def build():
        model, batch = large()
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["3"])), batch

    assert training_peak(build, [ChunkedLoss()], through(token_loss)) < 0.7 * LOGIT_BYTES


def test_a_count_of_items_from_the_transformers_trainer():
    batch = tokens() | {"num_items_in_batch": torch.tensor(77)}
    assert_same_gradients(architectures.llama(), lambda model: model(**batch).loss, tolerance=1e-6)


@pytest.mark.parametrize(
    "other",
    [
        lowmem.CheckpointBlocks(),
        lowmem.CheckpointBlocks("cls", "bert.encoder.layer.*"),
        lowmem.CheckpointBlocks("bert..cls"),
        lowmem.CheckpointSequential(),
        lowmem.GradientAccumulation(micro_batch_size=1),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:Checkpoint.*saves next to nothing")
def test_is_exact_with_other_strategies(other):
    model, batch, _ = architectures.build("bert")
    assert_trains_as_plain(model, [*CHUNKED, other], [batch] * 2, own_loss, 1e-5)


@tiny_model
@pytest.mark.parametrize("strategy", [lowmem.CheckpointSequential(n) for n in (2, 5, 7)], ids=repr)
def test_layers_after_the_head_may_be_recomputed(strategy):
    model = nn.Sequential(*language_model(), nn.Tanh(), nn.LogSoftmax(-1), nn.Flatten(0, 1))
    loss = through(lambda x, y: F.nll_loss(x, y.flatten()))
    assert_trains_as_plain(model, [*CHUNKED, strategy], [text()] * 2, loss, 1e-11)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=tiny_model)])
def test_the_head_may_be_inside_a_checkpoint_of_the_users(reentrant):
    ids, labels = text()

    def run(model):
        return token_loss(checkpoint(model[1:], model[0](ids), use_reentrant=reentrant), labels)

    assert_same_gradients(language_model(), run)


@pytest.mark.parametrize("frozen_body", [False, True])
@pytest.mark.parametrize(
    "loss_fn",
    [
        token_loss,
        lambda x, y: token_loss(x, y, reduction="sum"),
        lambda x, y: token_loss(x, y, weight=torch.arange(1.0, 12).double(), label_smoothing=0.1),
        lambda x, y: token_loss(x, y, reduction="none").sum() / (y >= 0).sum(),
        IN_CHUNKS["each sample"],
        IN_CHUNKS["soft targets"],
        sequence_scores,
    ],
)
def test_accumulation_reads_the_denominator(loss_fn, frozen_body):
    model, strategies = language_model(), [*CHUNKED, lowmem.GradientAccumulation(micro_batch_size=2)]
    model[:-1].requires_grad_(not frozen_body)
    assert_trains_as_plain(model, strategies, [text(5)] * 2, through(loss_fn), 1e-7)


def test_accumulation_skips_a_fully_masked_piece():
    ids, labels = text()
    labels[:2] = -100
    strategies = [*CHUNKED, lowmem.GradientAccumulation(micro_batch_size=2)]
    assert_trains_as_plain(language_model(), strategies, [(ids, labels)], through(token_loss), 1e-11)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("precision", [lowmem.Autocast, lowmem.Half])
@pytest.mark.parametrize("chunk_size", [1, 16])
def test_low_precision_loses_no_more_than_without_chunks(precision, dtype, chunk_size):
    model, batch = language_model(500, 8, dtype=torch.float32), text(8, 8, 500)
    # Without the loss's scale, most of these gradients would be below fp16's smallest number.
    forward_fn = through(lambda logits, labels: token_loss(logits, labels) / 16)

    def gradient_under(strategies):
        trained, found = copy.deepcopy(model), []
        trained[-1].weight.register_post_accumulate_grad_hook(
            lambda weight: found.append(flat([weight.grad]))
        )
        train(trained, strategies, [batch], forward_fn)
        return F.normalize(*found, dim=0)

    exact, whole = gradient_under([]), gradient_under([precision(dtype)])
    chunked = gradient_under([precision(dtype), ChunkedLoss(chunk_size)])
    assert (chunked - exact).norm() < 1.5 * (whole - exact).norm()
    assert (chunked == 0).sum() <= (whole == 0).sum() + 4


def test_backward_twice_and_double_backward():
    ids, labels = text()

    def twice(model):
        loss = token_loss(model(ids), labels)
        (3 * loss).backward(retain_graph=True)
        return loss

    def penalised(model):
        loss = token_loss(model(ids), labels)
        return sum(
            each.square().sum() for each in torch.autograd.grad(loss, model.parameters(), create_graph=True)
        )

    for run in (twice, penalised):
        assert_same_gradients(language_model(tied=True), run)


class Multiplications(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.count += args[-2].numel() * args[-1].shape[1]
        return func(*args, **(kwargs or {}))


def test_the_head_is_not_computed_twice():
    model, (ids, labels) = language_model(), text()

    def count(strategies):
        with Multiplications() as seen:
            gradients(model, strategies, lambda model: token_loss(model(ids), labels, label_smoothing=0.1))
        return seen.count

    assert count(CHUNKED) == count([])


def large():
    return language_model(2000, 16, dtype=torch.float32), text(8, 128, 2000)


LOGIT_BYTES = 8 * 128 * 2000 * 4


@pytest.mark.parametrize("loss_fn", [token_loss, IN_CHUNKS["soft cap"], sequence_scores, with_accuracy])
def test_whole_logits_never_exist(loss_fn):
    assert training_peak(large, [ChunkedLoss()], through(loss_fn)) < 0.7 * LOGIT_BYTES


def test_many_losses_do_not_each_hold_a_gradient():
    def build():
        return language_model(2000, 64, dtype=torch.float32), text(32, 4, 2000)

    peaks = [training_peak(build, CHUNKED, through(each)) for each in (token_loss, IN_CHUNKS["each sample"])]
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("own", [False, True])
def test_evaluate_holds_no_logits_and_weights_batches_by_their_labels(own):
    model, batch = large()
    data = [batch, tuple(each[:3, :50] for each in batch)]
    options = {"forward_fn": through(token_loss)} if own else {"loss_fn": token_loss}
    trainer, found = lowmem.Trainer(model, [ChunkedLoss()], device="cpu", **options), {}
    assert peak_of(lambda: found.update(trainer.evaluate(data))) < 0.5 * LOGIT_BYTES
    assert found == pytest.approx(lowmem.Trainer(model, device="cpu", **options).evaluate(data))


def test_metrics_predict_and_inference_get_real_tensors():
    model, batch, seen = architectures.llama().eval(), tokens(), []
    metrics = {"kept": lambda output, _: seen.append(output) or 0.0}
    trainer = lowmem.Trainer(model, CHUNKED, metrics=metrics, device="cpu")
    trainer.evaluate([batch])
    seen += [output.logits for output in trainer.predict([batch, {**batch, "labels": None}])]
    for mode in (torch.no_grad, torch.inference_mode):
        with lowmem.apply(model, CHUNKED), mode():
            seen.append(model(**{**batch, "labels": None}).logits)
    for logits in seen:
        assert type(logits) is torch.Tensor
        assert torch.equal(logits, model(**batch).logits)


@pytest.mark.parametrize("fused", [False, True])
def test_logits_can_be_read_until_the_weights_change(fused):
    model, batch = architectures.llama(), tokens()
    expected, optimizer = model(**batch).logits, torch.optim.Adam(model.parameters(), fused=fused)
    with lowmem.apply(model, CHUNKED):
        output = model(**batch)
        output.loss.backward()
        assert torch.equal(output.logits.argmax(-1), expected.argmax(-1))
        assert output.logits[0, 0, :2].tolist() == pytest.approx(expected[0, 0, :2].tolist(), abs=1e-6)
        with pytest.raises(lowmem.LowmemError, match="never exists"):
            output.logits.retain_grad()
        optimizer.step()
        with pytest.raises(lowmem.LowmemError, match="before the optimizer's step"):
            output.logits.argmax(-1)


@pytest.mark.parametrize("others", [[], [lowmem.Autocast(torch.bfloat16)]], ids=repr)
@pytest.mark.parametrize("loss_fn", [token_loss, IN_CHUNKS["soft cap"]])
def test_estimate_agrees_with_profile(loss_fn, others):
    reports = [
        report(*large(), [ChunkedLoss(), *others], loss_fn=loss_fn, device="cpu")
        for report in (lowmem.profile, lowmem.estimate)
    ]
    assert reports[0].peak_bytes < 0.7 * LOGIT_BYTES
    assert reports[1].peak_bytes == pytest.approx(reports[0].peak_bytes, rel=0.05)


@pytest.mark.parametrize("report_on", [lowmem.profile, lowmem.estimate])
def test_reports_let_a_tied_gradient_be_summed_in_place_as_training_does(report_on):
    def build():
        return language_model(2000, 256, tied=True, dtype=torch.float32), text(4, 32, 2000)

    (model, batch), strategies, forward_fn = build(), [ChunkedLoss(16)], through(token_loss)
    options = {"forward_fn": forward_fn, "optimizer": torch.optim.SGD(model.parameters()), "device": "cpu"}
    metered = training_peak(build, strategies, forward_fn, lambda each: torch.optim.SGD(each.parameters()))
    assert report_on(model, batch, strategies, **options).peak_bytes == pytest.approx(metered, rel=0.05)


def test_verify_compares_the_chunked_step():
    verdict = lowmem.verify(*large(), [ChunkedLoss()], loss_fn=token_loss, device="cpu")
    assert verdict.ok
    assert verdict.grad_error > 0


def test_warns_when_there_is_nothing_to_chunk():
    with pytest.warns(lowmem.LowmemWarning, match="fit in one chunk"):
        assert_trains_as_plain(language_model(), [ChunkedLoss()], [text()] * 2, through(token_loss))
    with pytest.warns(lowmem.LowmemWarning, match="did not run"):
        train(language_model(), CHUNKED, [text()] * 2, lambda model, batch: model[:2](batch[0]).sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(language_model(width=64), CHUNKED, [text()] * 2, through(token_loss))
    assert ["weights dominate" in str(each.message) for each in caught] == [True]


def test_a_custom_function_that_works_in_place_is_refused():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

    with pytest.raises(lowmem.LowmemError, match="out of place"):
        train(language_model(), CHUNKED, [text()], through(lambda x, y: token_loss(Doubled.apply(x), y)))


def test_bad_input_is_refused():
    with pytest.raises(lowmem.ConfigError, match="chunk_size is 0"):
        ChunkedLoss(0)
    with pytest.raises(lowmem.ConfigError, match=r"no nn\.Linear"):
        lowmem.apply(nn.Conv1d(1, 1, 1), CHUNKED)
    for label in (-1, CLASSES):
        model, (ids, labels) = language_model(), text()
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            train(model, CHUNKED, [(ids, labels.fill_(label))], through(token_loss))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["shift", "soft cap", "sequence_scores"])
def test_on_cuda(name):
    model, batch = language_model().cuda(), tuple(each.cuda() for each in text())
    reference = copy.deepcopy(model)
    train_plainly(reference, [batch] * 2, through(IN_CHUNKS[name]))
    train(model, CHUNKED, [batch] * 2, through(IN_CHUNKS[name]), sgd(model))
    assert_same_state(model, reference, 1e-10)
