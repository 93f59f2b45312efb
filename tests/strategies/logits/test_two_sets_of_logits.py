import copy
import math
from contextlib import nullcontext

import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, kl_divergence
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem import ChunkedLoss
from lowmem._torch.tensors import is_streamed
from tests.strategies.logits.test_chunked_loss import (
    CHUNKED,
    CLASSES,
    Multiplications,
    Reversed,
    assert_same_gradients,
    gradients,
    language_model,
    text,
    token_loss,
)
from tests.support import assert_same_state, assert_trains_as_plain, peak_of, sgd, train, train_plainly

pytestmark = pytest.mark.filterwarnings("ignore:.*saves next to nothing. it frees:lowmem.LowmemWarning")


def kl(s, t, y=None, reduction="batchmean"):
    return 4 * F.kl_div((s / 2).log_softmax(-1), (t / 2).softmax(-1), reduction=reduction)


def kl_by_hand(s, t, y):
    terms = t.softmax(-1) * (t.log_softmax(-1) - s.log_softmax(-1))
    return (terms.sum(-1) * (y >= 0)).sum() / (y >= 0).sum()


def jensen_shannon(s, t, y):
    p, q = s.log_softmax(-1), t.log_softmax(-1)
    mixture = torch.logaddexp(p, q) - math.log(2)
    return (p.exp() * (p - mixture) + q.exp() * (q - mixture))[y >= 0].sum() / (y >= 0).sum()


def stacked_mixture(s, t, y):
    p, q = s.log_softmax(-1), t.log_softmax(-1)
    mixture = torch.stack([p, q], -1).logsumexp(-1) - math.log(2)
    return F.kl_div(mixture, q, log_target=True, reduction="sum")


def in_place(s, t, y):
    q = s + 1
    before, terms = q.exp(), F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="none")
    q *= 2
    terms += before * q / 10
    return terms.masked_fill_(y[..., None] < 0, 0).mean()


def top_k(s, t, y):
    values, indices = t.topk(3)
    return -(values.softmax(-1) * s.log_softmax(-1).gather(-1, indices)).mean()


def without_infinities(s, t, y):
    s = s.masked_fill(torch.arange(s.shape[-1], device=s.device) == 2, -torch.inf)
    return -torch.masked_fill(t.softmax(-1) * s.log_softmax(-1), s.isinf(), 0).sum((1, 2)).mean()


def standardized(x):
    return (x - x.max(-1, keepdim=True).values) / x.std(dim=-1, keepdim=True)


LOSSES = {
    "sum": lambda s, t, y: kl(s, t, reduction="sum"),
    "masked terms": lambda s, t, y: (kl(s, t, reduction="none") * (y >= 0)[..., None]).sum() / (y >= 0).sum(),
    "reverse": lambda s, t, y: nn.KLDivLoss(reduction="batchmean", log_target=True)(
        t.log_softmax(-1), s.log_softmax(-1)
    ),
    "soft targets": lambda s, t, y: F.cross_entropy(s.flatten(0, 1), t.softmax(-1).flatten(0, 1)),
    "soft targets, classes second": lambda s, t, y: F.cross_entropy(
        s.mT, t.mT.softmax(1), label_smoothing=0.1
    ),
    "shifted and indexed": lambda s, t, y: kl(s[:, :-1][y[:, 1:] >= 0], t[:, :-1][y[:, 1:] >= 0]),
    "mse": lambda s, t, y: F.mse_loss(s, t.type_as(s)) + ((s - t) ** 2).mean(-1).sum(),
    "cosine": lambda s, t, y: F.cosine_similarity(s, t, dim=-1).mean(),
    "where": lambda s, t, y: torch.where(t > 0, s - t, torch.zeros_like(s)).abs().sum(),
    "standardized": lambda s, t, y: kl(standardized(s), standardized(t)),
    "entropy": lambda s, t, y: -(s.softmax(-1) * s.log_softmax(-1)).sum(-1).mean(),
    "NumPy's names": lambda s, t, y: ((s - s.mean(axis=-1, keepdims=True)) * t).sum(axis=-1).mean(),
    "distributions": lambda s, t, y: kl_divergence(Categorical(logits=t), Categorical(logits=s)).mean(),
    "policy": lambda s, t, y: ((p := Categorical(logits=s)).entropy() + p.log_prob(y.clamp(min=0))).mean(),
    "each sample": lambda s, t, y: sum(map(kl, s, t)) / len(s),
    "with labels": lambda s, t, y: 0.3 * token_loss(s, y) + 0.7 * kl(s, t),
    "detached self": lambda s, t, y: kl(s, s.detach() * 2 + t),
    **{each.__name__: each for each in (kl, kl_by_hand, jensen_shannon, stacked_mixture, in_place)},
    **{each.__name__: each for each in (top_k, without_infinities)},
}


def distilling(loss_fn, teacher, mode=torch.no_grad):
    def forward_fn(model, batch):
        with mode():
            taught = teacher(batch[0])
        return loss_fn(model(batch[0]), taught, batch[1])

    return forward_fn


def as_given(logits):
    return lambda _: logits


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_each_spelling_trains_as_plain(name, is_real):
    teacher, batch = language_model(width=9, bias=False), text()
    teacher = as_given(teacher(batch[0]).detach()) if is_real else teacher
    seen = []

    def loss_fn(s, t, y):
        loss = LOSSES[name](s, t, y)
        seen.append([type(each) is not torch.Tensor and each.materialized is None for each in (s, t)])
        return loss

    assert_trains_as_plain(
        language_model(tied=True), CHUNKED, [batch] * 2, distilling(loss_fn, teacher), 1e-10
    )
    assert seen[-1] == [True, not is_real]


CHANGES = [
    lambda x, other, y: x.log_softmax(-1),
    lambda x, other, y: x.tanh() * other,
    lambda x, other, y: other - x / 3,
    lambda x, other, y: torch.logaddexp(x, other.detach()),
    lambda x, other, y: x - other.logsumexp(-1, keepdim=True),
    lambda x, other, y: x * (y > 3)[..., None],
    lambda x, other, y: torch.stack([x, other, x]).mean(0),
    lambda x, other, y: x.clone().add_(other),
    lambda x, other, y: x.transpose(0, 1).contiguous().transpose(0, 1)[:, [6, 5, 4, 3, 2, 1, 0]],
]


@settings(max_examples=25)
@given(
    steps=st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 9), st.integers(0, 9)), max_size=6),
    ending=st.sampled_from([kl, kl_by_hand, jensen_shannon, LOSSES["shifted and indexed"], LOSSES["mse"]]),
    chunk_size=st.integers(1, 27),
    read=st.none() | st.integers(0, 9),
    seed=st.integers(0, 99),
)
@pytest.mark.filterwarnings("ignore:.*computed whole:lowmem.LowmemWarning")
def test_any_function_of_several_sets_of_logits(steps, ending, chunk_size, read, seed):
    torch.manual_seed(seed)
    model, (ids, labels) = nn.ModuleList(language_model(width=width) for width in (3, 4, 5)), text()
    real = torch.randn(4, 7, CLASSES, dtype=torch.float64)

    def run(model):
        with torch.no_grad():
            values = [model[2](ids), real]
        values += [model[0](ids), model[1](ids)]
        for change, first, second in steps:
            values.append(change(values[first % len(values)], values[second % len(values)], labels))
        whole = 0 if read is None else values[read % len(values)].sort().values[..., 0].sum()
        return ending(values[-1] + values[2], values[-2], labels) + whole

    assert_same_gradients(model, run, [ChunkedLoss(chunk_size)], 1e-9)


def test_the_losses_of_trl():
    utils = pytest.importorskip("trl.trainer.utils")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        jsd = pytest.importorskip("trl.experimental.gkd").GKDTrainer.generalized_jsd_loss

    def preference_and_entropy(s, t, y):
        scores = [utils.selective_log_softmax(x[:, :-1], y[:, 1:].clamp(min=0), 0.7).sum(1) for x in (s, t)]
        preference = -F.logsigmoid(torch.sub(*(scores[0] - scores[1]).chunk(2))).mean()
        return preference + utils.entropy_from_logits(s, 16).mean()

    def with_divergences(s, t, y):
        divergences = sum(jsd(s[:, :-1], t[:, :-1], y[:, 1:], beta, 2.0) for beta in (0, 0.3, 1))
        return preference_and_entropy(s, t, y) + divergences

    # TRL computes the divergence in fp32, whatever the model's dtype.
    for loss_fn, tolerance in ((preference_and_entropy, 1e-10), (with_divergences, 1e-6)):
        forward_fn = distilling(loss_fn, language_model(width=9))
        assert_trains_as_plain(language_model(), CHUNKED, [text()] * 2, forward_fn, tolerance)


@pytest.mark.cuda
def test_trl_passes_over_its_fused_kernel_on_cuda(monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    monkeypatch.setattr(utils, "is_triton_available", lambda: True)
    model, ids = language_model(dtype=torch.float32).cuda(), text()[0].cuda()
    expected = model(ids).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    with lowmem.apply(model, CHUNKED):
        torch.testing.assert_close(utils.selective_log_softmax(model(ids), ids), expected)
        with pytest.warns(lowmem.LowmemWarning, match="`stride`"):
            assert model(ids).stride(-1) == 1


def changed_after_joining(s, t, y):
    joined = s + t
    t[0] = 0
    s[1] = 0
    return kl(joined, t) + kl(s, t)


def changed_with_a_view(s, t, y):
    rows = s.flatten(0, 1)
    s += t
    return token_loss(rows, y)


WHOLE = {
    "over samples": lambda s, t, y: kl(s, t, reduction="none").sum(0).amax(),
    "each with each": lambda s, t, y: (s[:, None] * t[None]).mean(),
    "a stack's rows": lambda s, t, y: torch.stack([s, t])[:, 1].square().sum(),
    "custom function": lambda s, t, y: Reversed.apply(torch.stack([s * t, s], 1)).square().mean(),
    "in a checkpoint": lambda s, t, y: checkpoint(kl, s, t, use_reentrant=False),
    **{each.__name__: each for each in (changed_after_joining, changed_with_a_view)},
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_is_right_and_warns_once(name):
    forward_fn = distilling(WHOLE[name], language_model(width=9))
    with pytest.warns(lowmem.LowmemWarning) as caught:
        assert_trains_as_plain(language_model(), CHUNKED, [text()] * 2, forward_fn, 1e-10)
    assert ["computed whole" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("mode", [torch.inference_mode, nullcontext])
def test_a_frozen_teacher_in_any_mode(mode):
    forward_fn = distilling(kl, language_model(width=9).requires_grad_(False), mode)
    assert_trains_as_plain(language_model(), CHUNKED, [text()] * 2, forward_fn, 1e-10)


@pytest.mark.parametrize("name", ["kl", "sum", "masked terms", "soft targets"])
def test_accumulation_reads_the_denominator(name):
    strategies = [*CHUNKED, lowmem.GradientAccumulation(micro_batch_size=2)]
    forward_fn = distilling(LOSSES[name], language_model(width=9))
    assert_trains_as_plain(language_model(), strategies, [text(5)] * 2, forward_fn, 1e-7)


def test_double_backward():
    teacher, (ids, labels) = language_model(width=9)(text()[0]).detach(), text()

    def run(model):
        loss = jensen_shannon(model(ids), teacher, labels)
        found = torch.autograd.grad(loss, model.parameters(), create_graph=True)
        return sum(each.square().sum() for each in found)

    assert_same_gradients(language_model(tied=True), run)


def test_no_layer_is_computed_twice_for_a_total():
    model, batch = nn.ModuleList([language_model(), language_model(width=9)]), text()

    def count(strategies):
        with Multiplications() as seen:
            gradients(model, strategies, lambda both: distilling(stacked_mixture, both[1])(both[0], batch))
        return seen.count

    assert count(CHUNKED) == count([])


def test_a_teacher_that_changes_before_backward_is_refused():
    teacher = language_model(width=9)

    def loss_fn(s, t, y):
        loss = kl_by_hand(s, t, y)
        teacher[-1].weight.data.mul_(0.9)
        return loss

    with pytest.raises(lowmem.LowmemError, match="Update the teacher before you call it"):
        train(language_model(), CHUNKED, [text()], distilling(loss_fn, teacher))


def test_a_teachers_logits_serve_several_steps_of_any_loop():
    teacher, student, (ids, _) = language_model(width=9).requires_grad_(False), language_model(), text()

    def trained(strategies):
        optimizer = sgd(model := copy.deepcopy(student))
        with lowmem.apply(model, strategies), lowmem.apply(teacher, strategies):
            with torch.no_grad():
                taught = teacher(ids)
            for _ in range(2):
                terms = kl(model(ids), taught, reduction="none")
                terms.sum().backward()
                optimizer.step()
            return model.state_dict(), taught.sort().values

    torch.testing.assert_close(trained(CHUNKED), trained([]))
    (predicted,) = lowmem.Trainer(teacher, CHUNKED, device="cpu").predict([ids])
    assert type(predicted) is torch.Tensor


VOCABULARY = 2000
LOGIT_BYTES = 8 * 64 * VOCABULARY * 4
SMALL_CHUNKS = [ChunkedLoss(16)]


def large():
    models = [language_model(VOCABULARY, width, dtype=torch.float32) for width in (8, 12)]
    return *models, text(8, 64, VOCABULARY)


class WithTeacher(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def forward(self, ids):
        with torch.no_grad():
            taught = self.teacher(ids)
        return self.student(ids), taught


def in_forward_fn(student, teacher, batch):
    train(student, SMALL_CHUNKS, [batch], distilling(jensen_shannon, teacher))


def in_loss_fn(student, teacher, batch):
    def loss_fn(logits, ids):
        with torch.no_grad():
            taught = teacher(ids)
        return kl(logits, taught)

    train(student, SMALL_CHUNKS, [(batch[0], batch[0])], None, loss_fn=loss_fn)


def as_submodule(student, teacher, batch):
    train(WithTeacher(student, teacher), SMALL_CHUNKS, [batch], None, loss_fn=lambda pair, y: kl(*pair))


def without_adapters(student, _, batch):
    model = peft.get_peft_model(student, peft.LoraConfig(r=2, target_modules=["1", "3"]))
    with lowmem.apply(model, SMALL_CHUNKS):
        with torch.no_grad(), model.disable_adapter():
            taught = model(batch[0])
        kl(model(batch[0]), taught).backward()


def under_its_own_apply(student, teacher, batch):
    with lowmem.apply(student, SMALL_CHUNKS), lowmem.apply(teacher.requires_grad_(False), SMALL_CHUNKS):
        distilling(kl_by_hand, teacher)(student, batch).backward()


def in_evaluation(student, teacher, batch):
    lowmem.Trainer(student, SMALL_CHUNKS, forward_fn=distilling(kl, teacher), device="cpu").evaluate([batch])


@pytest.mark.parametrize(
    "job", [in_forward_fn, in_loss_fn, as_submodule, without_adapters, under_its_own_apply, in_evaluation]
)
def test_neither_set_of_logits_exists_whole(job):
    parts = large()
    assert peak_of(lambda: job(*parts)) < 0.7 * LOGIT_BYTES


def test_real_logits_are_not_copied_by_a_shift_or_a_mask():
    student, teacher, batch = large()
    taught = teacher(batch[0]).detach()[:, 1:]

    def forward_fn(model, batch):
        terms = F.mse_loss(model(batch[0])[:, 1:], taught, reduction="none")
        return terms[batch[1][:, 1:] >= 0].sum()

    assert peak_of(lambda: train(student, SMALL_CHUNKS, [batch], forward_fn)) < 0.3 * LOGIT_BYTES


def test_estimate_agrees_with_profile():
    student, teacher, batch = large()
    options = {"forward_fn": distilling(kl, teacher), "device": "cpu"}
    real, dry = (each(student, batch, SMALL_CHUNKS, **options) for each in (lowmem.profile, lowmem.estimate))
    assert real.peak_bytes < 0.7 * LOGIT_BYTES
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_both_output_layers_may_be_streamed(device):
    student, teacher = (language_model(600, width).to(device) for width in (16, 24))
    batch, reference = tuple(each.to(device) for each in text(classes=600)), copy.deepcopy(student)
    forward_fn = distilling(LOSSES["with labels"], teacher.requires_grad_(False))
    train_plainly(reference, [batch] * 2, forward_fn)
    train(student, [*CHUNKED, lowmem.OffloadWeights(window="64KiB")], [batch] * 2, forward_fn)
    assert is_streamed(student[-1].weight)
    assert is_streamed(teacher[-1].weight)
    assert_same_state(student, reference, 1e-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_loses_no_more_than_without_chunks(dtype):
    student, teacher = (language_model(200, width, dtype=torch.float32) for width in (8, 12))
    batch = text(classes=200)

    def update(strategies):
        train(model := copy.deepcopy(student), strategies, [batch] * 6, distilling(jensen_shannon, teacher))
        return F.normalize((model[-1].weight - student[-1].weight).flatten(), dim=0)

    exact, whole = update([]), update([lowmem.Autocast(dtype)])
    assert (update([lowmem.Autocast(dtype), *CHUNKED]) - exact).norm() < 1.5 * (whole - exact).norm()


@pytest.mark.parametrize(("loss_fn", "copies"), [(jensen_shannon, 3), (kl, 6)])
def test_a_budget_holds_for_a_distillation_from_the_first_step(loss_fn, copies):
    student, teacher, _ = large()
    # One sample cannot be split, and the last is too short for chunks to be worth their while.
    data = [text(1, length, VOCABULARY) for length in (1024, 1024, 64)]
    forward_fn, reference, budget = (
        distilling(loss_fn, teacher),
        copy.deepcopy(student),
        copies * 1024 * VOCABULARY * 4,
    )
    train_plainly(reference, data, forward_fn)
    trainer = lowmem.Trainer(
        student, budget=budget, forward_fn=forward_fn, optimizer=sgd(student), device="cpu"
    )
    assert peak_of(lambda: trainer.fit(data)) < budget
    assert_same_state(student, reference, 1e-5)
