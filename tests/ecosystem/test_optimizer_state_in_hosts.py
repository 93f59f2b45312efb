"""OffloadOptimizer and QuantizeOptimizer on the optimizers that other libraries make, wrap and resume."""

from contextlib import nullcontext

import accelerate
import lightning
import pytest
import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch.utils.data import DataLoader

import lowmem
from lowmem.storage.store import is_offloaded
from tests.support import classify, flat, labelled, mlp, seed

STRATEGIES = pytest.mark.parametrize(
    "strategy", [lowmem.OffloadOptimizer(), lowmem.QuantizeOptimizer()], ids=repr
)


def assert_follows(model, optimizer, reference, start, strategy):
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert (moves[0] - moves[1]).norm() <= (1e-4 if strategy.exact else 0.1) * moves[1].norm()
    states = optimizer.state.values()
    assert any(any(map(is_offloaded, each.values())) or "exp_avg.codes" in each for each in states)


@pytest.mark.parametrize("given", [True, False])
def test_accelerate_with_a_scaler_and_accumulation(given):
    strategy, models = lowmem.OffloadOptimizer(), []
    for strategies in ([], [strategy]):
        seed()
        models.append(model := mlp(2, 210))
        start, scaler = flat(model.parameters()), torch.GradScaler("cpu")
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        # accelerate makes a scaler only on a GPU. With one, it sets `step` on the optimizer.
        optimizer = AcceleratedOptimizer(torch.optim.AdamW(model.parameters()), scaler=scaler)
        with lowmem.apply(model, strategies, optimizer=optimizer if given else None):
            for factor in (1, 1, 1, torch.inf, 1, 1):
                with accelerator.accumulate(model):
                    scaler.scale(classify(model, labelled()) * factor).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                assert optimizer.step_was_skipped or factor == 1
    assert_follows(model, optimizer, models[0], start, strategy)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        seed()
        self.network = mlp(2, 210)

    def training_step(self, batch, batch_idx):
        return classify(self.network, batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


@STRATEGIES
@pytest.mark.xdist_group("lightning")
@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler")
def test_lightning_trains_and_resumes(strategy, tmp_path):
    data, start = DataLoader([labelled(), labelled()], batch_size=None), flat(Classifier().parameters())
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )

    def fit(strategies, epochs, saved=None):
        module = Classifier()
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.1, **quiet)
        with lowmem.apply(module, strategies):
            trainer.fit(module, data, ckpt_path=saved)
            trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module, trainer.optimizers[0]

    reference = fit([], 2)[0]
    fit([strategy], 1)
    assert_follows(*fit([strategy], 2, tmp_path / "last.ckpt"), reference, start, strategy)


@STRATEGIES
@pytest.mark.xdist_group("transformers")
def test_the_transformers_trainer_trains_and_resumes(strategy, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(300, (8, 8))]
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=300, n_positions=8)
    config.bos_token_id = config.eos_token_id = 0

    def build():
        seed()
        return transformers.GPT2LMHeadModel(config)

    def train(strategies, saved=None):
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings)
        trainer = transformers.Trainer(model := build(), arguments, train_dataset=rows)
        with lowmem.apply(model, strategies) if strategies else nullcontext():
            trainer.train(resume_from_checkpoint=saved)
        return model, trainer.optimizer

    reference, start = train([])[0], flat(build().parameters())
    assert_follows(*train([strategy]), reference, start, strategy)
    assert_follows(*train([strategy], str(tmp_path / "checkpoint-2")), reference, start, strategy)
