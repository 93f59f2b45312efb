from contextlib import ExitStack
from functools import cache

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import lowmem
from tests.ecosystem import hosts
from tests.ecosystem.hosts import AUTOCAST, BLOCKS, CHUNKED, COMPRESS, HALF, OFFLOAD, SEQUENTIAL, TILES
from tests.support import assert_same_state, classify, fingerprint, mlp, seed, sgd

pytestmark = pytest.mark.xdist_group("lightning")  # The plain runs are shared.


class Classifier(lightning.LightningModule):
    """It has no forward, and its steps go straight to a child."""

    def __init__(self):
        super().__init__()
        seed()
        self.network = hosts.network()

    def training_step(self, batch, batch_idx):
        return classify(self.network, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", classify(self.network, batch))

    def configure_optimizers(self):
        return sgd(self)


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := classify(self.network, batch))
        self.optimizers().step()
        return loss


class Applying(lightning.Callback):
    def __init__(self, strategies):
        self.strategies, self.stack = strategies, ExitStack()

    def on_fit_start(self, trainer, module):
        self.stack.enter_context(lowmem.apply(module, self.strategies))

    def on_fit_end(self, trainer, module):
        self.stack.close()


def fit(module, **settings):
    seed()
    data = DataLoader([hosts.batch(), hosts.batch()], batch_size=None)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, **quiet, **{"enable_checkpointing": False} | settings
    )
    with hosts.recorded(module) as run:
        trainer.fit(module, data, data)
    run.val_loss = trainer.callback_metrics["val_loss"].item()
    return run


@cache
def plain(kind=Classifier, **settings):
    return fit(kind(), **settings)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [(Classifier, each) for each in (BLOCKS, SEQUENTIAL, TILES, COMPRESS, OFFLOAD, CHUNKED, AUTOCAST)]
    + [(Manual, each) for each in (BLOCKS, OFFLOAD, CHUNKED)],
    ids=lambda each: getattr(each, "__name__", None) or repr(each),
)
def test_around_fit(strategy, kind):
    module = kind()
    with lowmem.apply(module, [strategy, lowmem.NoGrad()]):
        run = fit(module)
    run.assert_follows(plain(kind), strategy, peak_share=0.92)
    assert run.val_loss == pytest.approx(plain(kind).val_loss, rel=1e-5 if strategy.exact else 0.01)


@pytest.mark.parametrize("strategy", [SEQUENTIAL, OFFLOAD, CHUNKED], ids=repr)
def test_from_a_callback_under_lightnings_bf16_accumulation_and_clipping(strategy):
    settings = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    run = fit(Classifier(), callbacks=[Applying([strategy])], **settings)
    run.assert_follows(plain(**settings), peak_share=0.95, error=0.02 if strategy == CHUNKED else None)


def test_a_checkpoint_saved_under_two_applies_loads_into_a_plain_module(tmp_path):
    module = Classifier()
    before = fingerprint(module.network)
    with lowmem.apply(module, [BLOCKS]), lowmem.apply(module, [CHUNKED]):
        run = fit(module, enable_checkpointing=True, default_root_dir=tmp_path)
    run.assert_follows(plain())
    assert_same_state(Classifier.load_from_checkpoint(next(tmp_path.rglob("*.ckpt"))), module)
    assert fingerprint(module.network) == before
    assert "training_step" not in vars(module)


@pytest.mark.parametrize("strategy", hosts.NEEDING_THE_RUNNER, ids=repr)
@pytest.mark.parametrize("kind", [Classifier, Manual])
def test_what_needs_the_runner_is_refused_before_any_weight_changes(strategy, kind):
    module = kind()
    with (
        pytest.raises(lowmem.ConfigError, match=r"Runner\.step.*lowmem\.Trainer"),
        lowmem.apply(module, [strategy]),
    ):
        fit(module)
    assert torch.equal(hosts.weights_of(module), hosts.weights_of(kind()))


def test_half_serves_a_module_in_eval_mode():
    module = Classifier().eval()
    with lowmem.apply(module, [HALF]):
        assert module.network[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("strategy", "precision", "reason"),
    [
        (AUTOCAST, "bf16-true", "bfloat16 already"),
        (AUTOCAST, "bf16-mixed", "autocast already"),
        (lowmem.Shard(), "32", "only one process"),
    ],
    ids=repr,
)
def test_a_strategy_with_nothing_to_do_warns(strategy, precision, reason):
    module = Classifier()
    with pytest.warns(lowmem.LowmemWarning, match=reason), lowmem.apply(module, [strategy]):
        fit(module, precision=precision)


def test_a_step_that_has_run_its_own_backward_is_not_judged_by_what_is_left():
    module = Manual()
    module.network.unused = mlp(1, 2**17)  # Small models are not judged at all.
    module.network.unused.forward = lambda x: x
    with lowmem.apply(module, [AUTOCAST]):
        run = fit(module)
    assert run.val_loss == pytest.approx(plain(Manual).val_loss, rel=0.01)
