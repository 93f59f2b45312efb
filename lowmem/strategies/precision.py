"""Autocast and Half: train in 16 bits."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lowmem._torch.cpu import cpu_emulates_bf16
from lowmem._torch.modes import has_values
from lowmem._torch.tensors import is_sharded
from lowmem.base.devices import fast_low_precision
from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.optimizers import members_of
from lowmem.base.tensors import is_ordinary_parameter
from lowmem.chunked_update.row_linear import LARGEST_EMULATED, large_layers
from lowmem.chunked_update.update import stepped_whole, update_part
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, ConflictError, explains_positions
from lowmem.model.compiling import has_compiled_parts
from lowmem.storage.rounding import StochasticRounder
from lowmem.strategies.precision_inputs import InputCasts
from lowmem.strategies.savings_check import SavingsCheck

_AUTOCAST_SCALE = 2.0**16  # GradScaler's default.


@explains_positions
@dataclass(frozen=True, repr=False)
class Autocast(Strategy):
    """Mixed precision: fp32 weights, with forward and its activations in 16 bits. Lossy.

    Args:
        dtype: torch.bfloat16, or torch.float16, which brings a GradScaler. By default bf16, unless
            the device has no native support for it.
    """

    _nesting = Nesting.AUTOCAST
    exact = False
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            _require_half_dtype(self.dtype)

    def hooks(self, context: Context) -> Hooks:
        dtype = self.dtype or fast_low_precision(context.device)
        trained = {param.dtype for param in context.model.parameters() if param.requires_grad}
        if trained == {torch.float64}:
            raise ConfigError(
                f"{self!r} would do nothing, since autocast leaves float64 weights alone. "
                "Call model.float() first, or remove the strategy."
            )
        if dtype == torch.float16 and torch.float16 in trained:
            raise ConfigError(
                f"{self!r} needs fp32 weights to update, but this model's are fp16, which optimizers turn "
                "into NaN. Call model.float() first, or use Half(), which trains fp16 weights safely."
            )
        # Each 16-bit activation frees its own size, and each weight's cast copy is new.
        check = SavingsCheck(self, context).of_activations(
            lambda activations, cast_weights: activations - cast_weights, dtype
        )
        return Hooks(
            autocast=dtype,
            around_forward=check,
            loss_scale=_AUTOCAST_SCALE if dtype == torch.float16 else None,
        )


def _require_half_dtype(dtype: object) -> None:
    if dtype not in HALF_DTYPES:
        raise ConfigError(
            f"dtype is {dtype!r}, not a 16-bit float type. Pass torch.bfloat16 or torch.float16."
        )


# Below GradScaler's default, since here the weight gradients must fit in fp16 too.
_HALF_SCALE = 2.0**10


@explains_positions
@dataclass(frozen=True, repr=False)
class Half(Strategy):
    """Keeps weights, gradients, optimizer state and activations in 16 bits, with no fp32 copy. Lossy.

    Each update is computed in fp32, in row chunks, and rounded back stochastically. Buffers, and the
    weights of layers that keep running statistics, stay as they are. So do inputs with the shape of time
    steps or coordinates. The cast is not undone on exit.

    Args:
        dtype: torch.float16, which brings a GradScaler, or torch.bfloat16.
    """

    _nesting = Nesting.CASTS
    exact = False
    dtype: torch.dtype = torch.float16

    def __post_init__(self) -> None:
        _require_half_dtype(self.dtype)

    def hooks(self, context: Context) -> Hooks:
        model, rounder = context.model, StochasticRounder()
        update = update_part(self, context.optimizer, context.device, half_rounder=rounder)
        params = _weights_to_cast(model)
        self._check_range(params)
        self._check_optimizer(context)
        return InternalHooks(
            row_layers=self._row_layers(context),
            cast_weights=partial(self._cast_weights, list(params.values())),
            # This reconciles the fp32 tensors that a model makes for itself, such as rotary embeddings.
            autocast=self.dtype,
            wrap=InputCasts(self.dtype).wrappers(model, set(params.values())),
            loss_scale=_HALF_SCALE if self.dtype == torch.float16 else None,
            update=update,
            state=rounder,
        )

    def _check_optimizer(self, context: Context) -> None:
        whole = stepped_whole(context.optimizer)
        if whole and any(isinstance(each, DistributedDataParallel) for each in context.model.modules()):
            raise ConflictError(
                f"{self!r} gives {type(whole[0]).__name__} the weights themselves in fp32, after which "
                "DistributedDataParallel would no longer sum their gradients. Give the bare model to Trainer."
            )
        for each in members_of(context.optimizer):
            if callable(getattr(each, "eval", None)) and (self.dtype == torch.float16 or each in whole):
                raise ConflictError(
                    f"{type(each).__name__} also moves the weights in eval(), by state that {self!r} keeps "
                    "in another dtype. Use Autocast(), or Half(torch.bfloat16) with AdamWScheduleFree."
                )

    def _check_range(self, params: dict[str, nn.Parameter]) -> None:
        largest = torch.finfo(self.dtype).max
        for name, param in params.items():
            if is_sharded(param) and param.dtype != self.dtype:
                raise ConfigError(
                    f"{self!r} cannot cast weights that are sharded already. Use it from the start."
                )
            if self.dtype != torch.float16 or param.dtype == self.dtype:
                continue
            if is_ordinary_parameter(param) and param.numel() and has_values(param):
                low, high = param.detach().min(), param.detach().max()
                if largest < max(-low, high) < torch.inf:
                    raise ConfigError(
                        f"The weight {name!r} has values beyond ±{largest:g}, which fp16 would turn into "
                        "infinity. Use Half(torch.bfloat16)."
                    )

    def _cast_weights(self, params: list[nn.Parameter]) -> None:
        for param in [each for each in params if each.dtype != self.dtype]:
            gradient, param.grad = param.grad, None
            param.data = param.data.to(self.dtype)
            if gradient is not None:
                param.grad = gradient.to(self.dtype)

    def _row_layers(self, context: Context) -> list[nn.Linear]:
        """Where bf16 is emulated, row chunks of a large weight's gradient need less scratch memory."""
        is_emulated = context.device.type == "cpu" and self.dtype == torch.bfloat16 and cpu_emulates_bf16()
        if not is_emulated or has_compiled_parts(context.model):  # It would cut a compiled graph.
            return []
        return large_layers(context.model, 2 * LARGEST_EMULATED)


def _weights_to_cast(model: nn.Module) -> dict[str, nn.Parameter]:
    beside_statistics = {
        param for module in model.modules() if _keeps_statistics(module) for param in module.parameters()
    }
    return {
        name: param
        for name, param in model.named_parameters()
        if param.dtype.is_floating_point and param.dtype.itemsize >= 2 and param not in beside_statistics
    }


def _keeps_statistics(module: nn.Module) -> bool:
    """BatchNorm and spectral norm need their weights in the dtype of their fp32 buffers."""
    buffers = module.named_buffers(recurse=isinstance(module, nn.utils.parametrize.ParametrizationList))
    return any(name == "running_mean" or name.endswith("_u") for name, _ in buffers)
