import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import lowmem
from tests import architectures
from tests.support import labelled, mlp, peak_of, tiny_model


def accuracy(output, target):
    return (output.argmax(-1) == target).float().mean()


def in_batches(batch, sizes):
    return list(zip(*(tensor.split(sizes) for tensor in batch), strict=True))


@pytest.mark.parametrize("strategies", [[], [lowmem.GradientAccumulation(micro_batch_size=3)]])
@pytest.mark.parametrize("weight", [None, torch.tensor([0.1, 1.0, 2.0, 5.0])])
def test_results_are_over_all_samples(strategies, weight):
    model, (inputs, target) = nn.Sequential(mlp(), nn.Dropout()), labelled(13)
    metrics = {"accuracy": accuracy, "f1": torchmetrics.F1Score("multiclass", num_classes=4, average="macro")}
    loss_fn = nn.CrossEntropyLoss(weight)
    trainer = lowmem.Trainer(model, strategies, loss_fn=loss_fn, metrics=metrics, device="cpu")
    results = trainer.evaluate(in_batches((inputs, target), [8, 4, 1]))
    assert model.training
    output = model.eval()(inputs).detach()
    expected = {name: fn(output, target).item() for name, fn in {"loss": loss_fn, **metrics}.items()}
    assert results == pytest.approx(expected, rel=1e-5)


def masked_mean(output, target):
    return (output.square().sum(1) * (target > 1)).sum() / (target > 1).sum()


@pytest.mark.parametrize(
    ("options", "weight_fn"),
    [
        ({"loss_fn": nn.CrossEntropyLoss(reduction="sum")}, None),
        ({"loss_fn": masked_mean}, None),
        ({"forward_fn": lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction="sum")}, None),
        (
            {"forward_fn": lambda m, b: masked_mean(m(b[0]), b[1])},
            lambda micro_batch: (micro_batch[1] > 1).sum(),
        ),
    ],
)
def test_micro_batches_do_not_change_the_loss(options, weight_fn):
    model, data = mlp(), [labelled(13)]
    strategy = lowmem.GradientAccumulation(micro_batch_size=3, weight_fn=weight_fn)
    whole, split = (
        lowmem.Trainer(model, s, device="cpu", **options).evaluate(data) for s in ([], [strategy])
    )
    assert split == pytest.approx(whole, rel=1e-5)


def test_a_language_models_loss_is_over_all_tokens():
    model, batch, _ = architectures.build("llama")
    batch["labels"][1] = -100
    rows = [{key: value[index : index + 1] for key, value in batch.items()} for index in range(4)]
    results = lowmem.Trainer(model, metrics={"accuracy": accuracy}, device="cpu").evaluate(rows)
    output = model(**batch)
    assert results["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert results["accuracy"] == pytest.approx(accuracy(output.logits, batch["labels"]).item())


def test_eval_fn_gives_outputs_or_scalars():
    model, batch = mlp(), labelled()

    def evaluate(eval_fn, **options):
        return lowmem.Trainer(model, eval_fn=eval_fn, val_data=[batch], device="cpu", **options).evaluate()

    results = evaluate(lambda m, b: (-m(b[0]), b[1]), loss_fn=F.cross_entropy)
    assert results == {"loss": F.cross_entropy(-model(batch[0]), batch[1]).item()}
    assert evaluate(lambda m, b: {"size": len(b[0])}) == {"size": 12}
    with pytest.raises(lowmem.ConfigError, match=r"Return \(output, target\)"):
        evaluate(lambda m, b: m(b[0]))
    with pytest.raises(lowmem.ConfigError, match="results are scalars"):
        evaluate(lambda m, b: {"logits": m(b[0])})
    with pytest.raises(lowmem.ConfigError, match="Pass eval_fn"):
        evaluate(None, forward_fn=lambda m, b: m(b[0]).sum(), metrics={"accuracy": accuracy})


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_memory_does_not_grow_with_the_data(method):
    trainer = lowmem.Trainer(
        mlp(outputs=1000), loss_fn=F.cross_entropy, metrics={"a": accuracy}, device="cpu"
    )

    def peak(count):
        batches = (labelled(64) for _ in range(count))
        if method == "evaluate":
            return peak_of(lambda: trainer.evaluate(batches))
        return peak_of(lambda: sum(len(output) for output in trainer.predict(x for x, _ in batches)))

    assert peak(40) == peak(3)


def test_predict_leaves_the_callers_code_between_batches_alone():
    model, inputs = nn.Sequential(mlp(), nn.Dropout()), torch.randn(3, 8)
    trainer = lowmem.Trainer(model, device="cpu")
    for output in trainer.predict([inputs, (inputs,), {"input": inputs}]):
        assert torch.equal(output, model[0](inputs))
        assert (output.requires_grad, torch.is_grad_enabled(), model.training) == (False, True, True)
    assert next(trainer.predict([inputs], forward_fn=lambda m, x: m[0][0](x))).shape == (3, 16)
    with pytest.raises(lowmem.ConfigError, match="all input"):
        next(trainer.predict([labelled()]))


@tiny_model
def test_a_cache_filled_in_validation_does_not_break_training():
    class Caching(nn.Linear):
        table = None

        def forward(self, x):
            self.table = torch.rand(4) if self.table is None else self.table
            return super().forward(x) * self.table

    trainer = lowmem.Trainer(Caching(8, 4), [lowmem.NoGrad()], loss_fn=F.cross_entropy, device="cpu")
    trainer.evaluate([labelled()])
    assert len(trainer.fit([labelled()]).losses) == 1


def test_no_data():
    trainer = lowmem.Trainer(mlp(), loss_fn=F.cross_entropy, device="cpu")
    for data, message in ((None, "has no data"), ([], "is empty")):
        with pytest.raises(lowmem.ConfigError, match=message):
            trainer.evaluate(data)
