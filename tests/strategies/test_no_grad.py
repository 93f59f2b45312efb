import torch

import lowmem
from lowmem import NoGrad
from tests.support import assert_trains_as_plain, labelled, mlp


def test_acts_only_on_the_whole_model_in_eval_mode_when_no_input_needs_a_gradient():
    model, x = mlp(), torch.randn(2, 8)
    with lowmem.apply(model, [NoGrad(), lowmem.CheckpointSequential()]):
        assert not model.eval()(x).requires_grad
    with lowmem.apply(model, [NoGrad()]):
        assert model[0](x).requires_grad
        assert model(x.clone().requires_grad_()).requires_grad
        assert model.train()(x).requires_grad
    assert model.eval()(x).requires_grad


def test_a_step_in_eval_mode_still_trains():
    assert_trains_as_plain(mlp().eval(), [NoGrad()], [labelled()] * 2)
