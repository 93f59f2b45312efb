from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowmem.loss.objective import Objective


class Subclassed(nn.MSELoss):
    pass


def hooked():
    loss = nn.MSELoss()
    loss.register_forward_hook(print)
    return loss


def mse_loss(output, target):
    return F.mse_loss(output, target)


@pytest.mark.parametrize(
    "loss_fn",
    [None, F.mse_loss, partial(F.cross_entropy, label_smoothing=0.1), nn.CrossEntropyLoss(torch.ones(3))],
)
def test_torchs_own_losses_run_none_of_the_users_code(loss_fn):
    assert Objective(loss_fn).calls_only(nn.Linear(2, 2))


@pytest.mark.parametrize(
    "objective",
    [
        Objective(mse_loss),
        Objective(partial(mse_loss)),
        Objective(Subclassed()),
        Objective(hooked()),
        Objective(nn.Bilinear(2, 2, 1)),
        Objective(nn.TripletMarginWithDistanceLoss(distance_function=mse_loss)),
        Objective(partial(F.triplet_margin_with_distance_loss, distance_function=mse_loss)),
        Objective(forward_fn=F.mse_loss),
    ],
)
def test_any_other_loss_may_run_anything(objective):
    assert not objective.calls_only(nn.Linear(2, 2))
