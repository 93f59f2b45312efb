"""A budget for a batch that is one sample already."""

import copy

import pytest
import torch
import torch.nn.functional as F

import lowmem
from tests import architectures
from tests.strategies.tiles.test_slabs import UNet
from tests.support import assert_same_state, peak_of, sgd, train_plainly


def image_job():
    return UNet(), (torch.randn(1, 1, 256, 128), torch.randn(1, 1, 256, 128)), {"loss_fn": F.mse_loss}


def sequence_job():
    model = architectures.llama(hidden_size=32, intermediate_size=1024, num_hidden_layers=2)
    return model, dict.fromkeys(("input_ids", "labels"), torch.randint(50, (1, 512))), {}


def loss_of(model, batch):
    return model(**batch).loss if isinstance(batch, dict) else F.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize(("job", "share"), [(image_job, 0.42), (sequence_job, 0.25)])
def test_it_trains_the_same_in_less_than_checkpoints_need(job, share):
    model, batch, options = job()
    reference = copy.deepcopy(model)
    budget = int(share * peak_of(lambda: train_plainly(reference, [batch] * 2, loss_of)))
    trainer = lowmem.Trainer(model, optimizer=sgd(model), budget=budget, device="cpu", **options)
    assert peak_of(lambda: trainer.fit([batch] * 2)) <= budget
    assert any(getattr(each, "dim", None) for each in trainer.added_strategies)
    assert_same_state(model, reference, 1e-4)


def test_prediction_and_validation_of_an_input_that_is_larger_than_any_in_training():
    model, small, _ = image_job()
    small, large, results = [each[..., :32, :32] for each in small], torch.randn(1, 1, 512, 256), []
    with torch.no_grad():
        budget = int(0.5 * peak_of(lambda: model(large)))
    trainer = lowmem.Trainer(model, loss_fn=F.mse_loss, budget=budget, device="cpu")
    trainer.fit([small])
    assert peak_of(lambda: results.extend(trainer.predict([large]))) <= budget
    assert peak_of(lambda: results.append(trainer.evaluate([(large, large)])["loss"])) <= budget
    with torch.no_grad():
        torch.testing.assert_close(results[0], expected := model(large), rtol=1e-4, atol=1e-4)
    assert results[1] == pytest.approx(F.mse_loss(expected, large).item())
    trainer.fit([small])
    assert trainer.added_strategies == []


def test_the_error_does_not_advise_a_smaller_batch():
    model, batch, options = image_job()
    with pytest.raises(lowmem.BudgetError, match="smaller crops") as error:
        lowmem.Trainer(model, budget="1MiB", device="cpu", **options).fit([batch])
    assert "smaller batches" not in str(error.value)
