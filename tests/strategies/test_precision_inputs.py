"""Half keeps the inputs that 16 bits would spoil, or warns."""

import copy

import pytest
import torch
from torch import nn

import lowmem
from lowmem import Half
from tests.support import flat, train

half_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


class Notes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def forward(self, x, extra=None):
        self.seen = x, extra
        return self.layer(torch.ones(2, 8)).square().mean()


def seen_under(dtype, x, extra=None, steps=1):
    model = Notes()
    train(model, [Half(dtype)], [(x, extra)] * steps, lambda model, batch: model(batch[0], extra=batch[1]))
    return model.seen


@half_dtypes
@pytest.mark.parametrize(
    ("main", "shape"),
    [
        *[((4, 2, 8), shape) for shape in [(), (4,), (4, 1), (4, 1, 1, 1), (4, 100, 3)]],
        ((4, 3, 6, 8, 8), (4, 6)),
    ],
)
def test_times_and_coordinates_arrive_whole_and_features_in_16_bits(main, shape, dtype):
    times = torch.rand(shape)
    x, extra = seen_under(dtype, torch.randn(main), {"when": times})
    assert x.dtype == dtype
    assert torch.equal(extra["when"], times)


def test_a_time_for_each_token_arrives_whole():
    times = 1000 * torch.rand(4, 16, dtype=torch.float64)
    assert torch.equal(seen_under(torch.bfloat16, torch.randint(9, (4, 16)), times)[1], times.float())


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(2.0 ** -torch.arange(8), requires_grad=False)

    def forward(self, time):
        return (time[:, None] * self.frequencies).sin()


@pytest.mark.parametrize("others", [[], [lowmem.GradientAccumulation(micro_batch_size=8)]], ids=repr)
def test_a_time_embedding_gets_the_gradients_of_fp32(others):
    model, times = nn.Sequential(Fourier(), nn.Linear(8, 1)), 1000 * torch.rand(16)
    reference, before = copy.deepcopy(model), flat(model[1].bfloat16().parameters())
    reference[1].bfloat16().float()
    reference(times).mean().backward()
    optimizer = torch.optim.SGD(model[1].parameters(), lr=10)
    options = {"optimizer": optimizer, "forward_fn": lambda model, batch: model(batch).float().mean()}
    lowmem.Trainer(model, [Half(torch.bfloat16), *others], device="cpu", **options).fit([times])
    moved = (before - flat(model[1].parameters())) / 10
    torch.testing.assert_close(
        moved, flat(each.grad for each in reference[1].parameters()), atol=0.02, rtol=0
    )


def test_torchs_own_layers_still_get_narrow_inputs_in_their_dtype():
    for model in (nn.GRU(1, 4), nn.Sequential(nn.LayerNorm(3), nn.PReLU()), nn.Sequential(nn.GRUCell(3, 2))):
        x = torch.randn(5, 1 if isinstance(model, nn.GRU) else 3)
        train(model, [Half(torch.bfloat16)], [x], lambda model, batch: model(batch)[0].float().mean())


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [(torch.bfloat16, 1000, 0), (torch.bfloat16, 0.1, 48), (torch.float16, 1e6, 0)],
    ids=["large", "far from zero", "beyond the range"],
)
def test_features_that_rounding_spoils_warn_once(dtype, scale, offset):
    with pytest.warns(lowmem.LowmemWarning, match="rounds argument 1 of Notes.*Autocast") as caught:
        seen_under(dtype, offset + scale * torch.rand(4, 16), steps=2)
    assert len(caught) == 1


@half_dtypes
def test_ordinary_features_pixels_and_masks_do_not_warn(dtype):
    mask = torch.full((4, 1, 8, 8), -1e9).triu(1)
    for x in (torch.randn(4, 64), 255 * torch.rand(4, 3, 8, 8), mask, torch.ones(0, 8), torch.zeros(4, 8)):
        assert seen_under(dtype, x)[0].dtype == dtype


def test_an_operation_that_needs_equal_dtypes_names_the_kept_input():
    class Scatters(Notes):
        def forward(self, x, weights):
            return self.layer(x.index_add(0, torch.arange(4), x * weights[:, None])).mean()

    with pytest.raises(RuntimeError, match="Half leaves argument 2 of Scatters in fp32"):
        train(Scatters(), [Half()], [(torch.randn(4, 8), torch.rand(4))], lambda model, batch: model(*batch))
