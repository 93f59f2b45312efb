"""Trainer and the reports on a LightningModule that has no loss_fn or forward_fn."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import lowmem
from lowmem.loss.objective import Objective
from tests.support import assert_same_state, classify, fingerprint, labelled, mlp, seed, sgd, train_plainly

pytestmark = pytest.mark.filterwarnings("error:.*self.log")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mlp()

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        loss = classify(self, batch)
        self.log("train_loss", loss, prog_bar=True)
        self.log_dict({"samples": len(batch[0]), "doubled": 2 * loss[None]})
        return loss + torch.zeros(1, device=self.device)


class WithoutIndex(Classifier):
    def training_step(self, batch):
        return {"loss": classify(self.network, batch), "extra": 1.0}


class Autoencoder(lightning.LightningModule):
    """Its forward takes the batch, draws random numbers and keeps statistics, but returns no loss."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())

    def forward(self, x):
        self.log("mean", x.mean())
        return self.network(x.mul_(2))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch), batch)


class OwnLoss(Classifier):
    def forward(self, x, y):
        return classify(self.network, (x, y))

    def training_step(self, batch, batch_idx):
        return self(*batch) / self.trainer.num_devices


def trainer_for(model, batches, strategies=(), **options):
    return lowmem.Trainer(
        model, strategies, train_data=batches, optimizer=sgd(model), device="cpu", **options
    )


@pytest.mark.parametrize(
    ("kind", "batch", "loss_of"),
    [
        (Classifier, labelled, classify),
        (WithoutIndex, labelled, classify),
        (Autoencoder, lambda: torch.randn(12, 8), lambda model, x: F.mse_loss(model.network(x.mul_(2)), x)),
        (OwnLoss, labelled, lambda model, batch: model(*batch)),
    ],
)
def test_it_trains_as_a_plain_loop_does(kind, batch, loss_of):
    model, batches = kind(), [batch() for _ in range(3)]
    reference, before = copy.deepcopy(model), fingerprint(model)
    seed()
    expected = train_plainly(reference, copy.deepcopy(batches), loss_of)
    seed()
    assert trainer_for(model, batches).fit().losses == expected
    assert_same_state(model, reference)
    assert fingerprint(model) == before


def test_what_it_logs_is_in_the_history_also_in_micro_batches():
    model, batches = Classifier(), [labelled()]
    reference = copy.deepcopy(model)
    (loss,) = train_plainly(reference, batches)
    (epoch,) = trainer_for(model, batches, [lowmem.GradientAccumulation(micro_batch_size=4)]).fit().epochs
    assert [epoch[name] for name in ("train_loss", "doubled", "samples")] == pytest.approx(
        [loss, 2 * loss, 4]
    )
    assert_same_state(model, reference, 1e-6)


def logging_loss(self, batch, batch_idx):
    self.log_dict({"val_loss": 3 * classify(self, batch), "val_score": 0.5})


def returning_loss(self, batch):
    self.log("val/score", 0.5)
    return 3 * classify(self, batch)


@pytest.mark.parametrize(
    ("step", "factor"),
    [
        (logging_loss, 3),
        (returning_loss, 3),
        (lambda self, batch, _: {"val_loss": 3 * classify(self, batch), "score": 0.5}, 3),
        (lambda self, batch, _: self.log("score", 0.5), 1),
    ],
)
def test_evaluation_uses_validation_step(step, factor):
    model, batch = type("Validated", (Classifier,), {"validation_step": step})(), labelled()
    (epoch,) = trainer_for(model, [batch], val_data=[batch]).fit().epochs
    assert epoch["val_loss"] == pytest.approx(factor * classify(model, batch).item())
    assert {name for name in epoch if name.startswith("val_")} == {"val_loss", "val_score"}


def test_without_validation_step_evaluation_uses_training_step():
    model, batch = WithoutIndex(), labelled()
    scores = trainer_for(model, [batch]).evaluate([batch])
    assert scores == pytest.approx({"loss": classify(model, batch).item(), "extra": 1.0})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", [Classifier, OwnLoss])
def test_the_reports_and_plan_take_it(kind, device):
    model, batch = kind(), labelled(256)
    for report in (lowmem.profile, lowmem.estimate):
        expected = report(model.network, batch, forward_fn=classify, device=device).peak_bytes
        assert report(model, batch, device=device).peak_bytes == pytest.approx(expected, rel=0.05)
    assert lowmem.plan(model, batch, "1GiB", device=device).strategies == []
    assert model.device.type == "cpu"


def test_its_step_is_more_than_a_call_of_the_model():
    assert not Objective().calls_only(Classifier())
    assert Objective(F.cross_entropy).calls_only(Classifier())


def test_manual_optimization_is_refused():
    model = Classifier()
    model.automatic_optimization = False
    with pytest.raises(lowmem.ConfigError, match="makes its own updates"):
        trainer_for(model, [labelled()]).fit()


def test_a_step_that_needs_lightnings_trainer_is_told_what_to_do():
    model = type("Needy", (Classifier,), {"training_step": lambda self, batch: self.trainer.datamodule})()
    with pytest.raises(AttributeError, match=r"no self\.trainer\.datamodule\. Train with Lightning"):
        trainer_for(model, [labelled()]).fit()
    assert model._trainer is None


class Scheduled(Classifier):
    def __init__(self):
        super().__init__()
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro")

    def training_step(self, batch, batch_idx):
        return classify(self, batch) / (1 + batch_idx + 2 * self.current_epoch + 3 * self.global_step)

    def validation_step(self, batch, batch_idx):
        self.f1.update(self(batch[0]), batch[1])
        self.log_dict({"val_f1": self.f1, "val_index": float(batch_idx), "val_loss": classify(self, batch)})

    def configure_optimizers(self):
        return sgd(self)


def test_indices_and_metric_objects_are_as_in_lightnings_own_loop():
    model, batches = Scheduled(), DataLoader([labelled() for _ in range(3)], batch_size=None)
    reference = copy.deepcopy(model)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    host = lightning.Trainer(accelerator="cpu", max_epochs=2, enable_model_summary=False, **quiet)
    host.fit(reference, batches, batches)
    epoch = trainer_for(model, batches, val_data=batches).fit(epochs=2).epochs[-1]
    assert_same_state(model, reference)
    for name in ("val_f1", "val_index", "val_loss"):
        assert epoch[name] == pytest.approx(host.callback_metrics[name].item())


def test_a_runner_counts_its_batches_as_one_epoch():
    model, batch = Scheduled(), labelled()
    with lowmem.apply(model, [], optimizer=sgd(model, lr=0)) as runner:
        first, second = (runner.step(batch).item() for _ in range(2))
    assert first == pytest.approx(5 * second)
