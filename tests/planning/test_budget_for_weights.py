"""A budget that is smaller than the weights."""

import copy
import gc
import tempfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

import lowmem
from lowmem._torch.tensors import is_streamed
from tests.ecosystem import loops
from tests.support import DEVICES, assert_same_state, classify, labelled, mlp, seed, train_plainly

MIB = 2**20


def adamw(model):
    return loops.adamw([each for each in model.parameters() if each.requires_grad])


def frozen_but_for_the_first_layer():
    (model := mlp(25, 512).requires_grad_(False))[0].requires_grad_()  # It has 24 MiB of weights.
    return model


def within(size, device, run):
    """Runs `run(budget)`, with room for cuBLAS's workspaces beside `size`, and checks the peak."""
    gc.collect()
    budget = size * MIB
    if device == "cuda":
        from tests.cuda.support import workspace_bytes

        budget += workspace_bytes() + MIB
        torch._C._cuda_clearCublasWorkspaces()
    with lowmem.measure(device) as memory:
        result = run(budget)
    assert memory.peak_bytes <= budget
    return result


def fit(model, batches, device, budget, **options):
    options = options or {"loss_fn": F.cross_entropy}
    trainer = lowmem.Trainer(model, optimizer=adamw(model), budget=budget, device=device, **options)
    trainer.fit(batches, val_data=batches[:1])
    return trainer


def streamed_bytes(model):
    return sum(each.nbytes for each in model.parameters() if is_streamed(each))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (frozen_but_for_the_first_layer, {}),
        (frozen_but_for_the_first_layer, {"forward_fn": classify}),
        (partial(mlp, 13, 512), {"loss_fn": F.cross_entropy, "max_grad_norm": 1e3}),
    ],
)
def test_trainer_fits_a_model_that_is_larger_than_the_budget(build, options, device):
    model, batches = build(), [labelled() for _ in range(3)]
    train_plainly(reference := copy.deepcopy(model), batches, optimizer=adamw(reference))
    trainer = within(6, device, partial(fit, model, batches, device, **options))
    assert lowmem.OffloadWeights in map(type, trainer.added_strategies)
    (output,) = within(6, device, lambda _: list(trainer.predict([batches[0][0]])))
    torch.testing.assert_close(output, reference(batches[0][0]), rtol=1e-4, atol=1e-5)
    assert_same_state(model.cpu(), reference, 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_what_fits_stays_on_the_device_or_comes_back(device):
    model, batches = frozen_but_for_the_first_layer(), [labelled() for _ in range(3)]
    if device == "cuda":  # A CPU's meter would not see the weights that were there before it.
        within(20, device, partial(fit, model, batches, device))
    else:
        fit(model, batches, device, 20 * MIB)
    assert 4 * MIB < streamed_bytes(model) < 12 * MIB
    assert fit(model, batches, device, 100 * MIB).added_strategies == []
    assert not streamed_bytes(model)


def test_a_resumed_run_goes_on_as_an_unbroken_one(tmp_path):
    def run(steps, callbacks):
        seed()
        model, batches = mlp(5, 512), [labelled() for _ in range(4)]
        options = {"loss_fn": F.cross_entropy, "budget": "3MiB", "callbacks": callbacks, "device": "cpu"}
        lowmem.Trainer(model, optimizer=adamw(model), **options).fit(batches, max_steps=steps)
        return model

    run(2, [lowmem.SaveState(tmp_path)])
    resumed = run(4, [lowmem.SaveState(tmp_path, resume=True)])
    assert streamed_bytes(resumed)
    assert_same_state(resumed, run(4, []), 1e-6)


def decoder():
    seed()
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes))  # 14 MiB.


ROWS = [dict.fromkeys(("input_ids", "labels"), torch.arange(start, start + 8)) for start in range(4)]


def with_transformers(around, device, model):
    with around(model), tempfile.TemporaryDirectory() as folder:
        settings = loops.settings(folder, device, 1) | {"gradient_accumulation_steps": 2, "max_steps": 2}
        transformers.Trainer(model, transformers.TrainingArguments(**settings), train_dataset=ROWS).train()
    return model


def with_lightning(around, device, model):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, batch_idx):
            return self.network(**batch).loss

        def configure_optimizers(self):
            return adamw(self)

    (module := Module()).network = model
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    with around(module):
        trainer = lightning.Trainer(accelerator=device, devices=1, max_steps=2, gradient_clip_val=1, **quiet)
        trainer.fit(module, DataLoader(ROWS))
    return module


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::lowmem.LowmemWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loop", [with_transformers, with_lightning])
def test_a_host_that_moves_the_model_itself_stays_within_the_budget(loop, device):
    reference = loop(nullcontext, device, decoder()).cpu()
    start = decoder()
    model = within(
        8, device, lambda budget: loop(partial(lowmem.apply, budget=budget, device=device), device, start)
    )
    assert streamed_bytes(model) > 8 * MIB
    assert_same_state(model.cpu(), reference, 1e-5)
