"""Operators with private names, what torch knows of any operator, and how each treats its dimensions."""

from functools import cache
from typing import Any

import torch

from lowmem._torch.lookup import private

_ESTIMATES = "estimates and budgets"
READ_SCALAR = private("torch:ops.aten._local_scalar_dense.default", _ESTIMATES)
FUSED_ATTENTION = private("torch:ops.aten._native_multi_head_attention.default", _ESTIMATES)
FUSED_ENCODER_LAYER = private("torch:ops.aten._transformer_encoder_layer_fwd.default", _ESTIMATES)
FUSED_ADDMM = private("torch:ops.aten._addmm_activation", _ESTIMATES)
convolution_backend = private("torch._C:_select_conv_backend", _ESTIMATES)

ATTENTION, PRODUCT = "attention", "product"
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
PADDING_FUNCTIONS = ("_pad_packed_sequence", "pad_sequence")


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def overload_name(operator: Any) -> str:
    return operator._overloadname


def flop_formulas() -> dict[Any, Any]:
    """torch's own table leaves out the CPU's attention, and in an older torch refuses grouped queries."""
    from torch.utils.flop_counter import flop_registry

    names = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    kernels = (getattr(torch.ops.aten, f"_scaled_dot_product_{name}", None) for name in names)
    return flop_registry | dict.fromkeys(filter(None, kernels), _attention_flops)


def _attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Their outputs take no values from any tensor.
FACTORIES = _named(
    "empty empty_strided zeros ones full rand randn randint scalar_tensor new_empty new_empty_strided "
    "new_zeros new_ones new_full empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
)
REPEATS = _named("expand repeat")
RESHAPES = _named("view unsafe_view reshape_alias")
REARRANGEMENTS = _named("t transpose permute squeeze unsqueeze expand alias detach clone to_copy lift_fresh")
# They treat each position alone, and lack torch's own tag for that.
ELEMENT_WISE = _named(
    "copy fill zero masked_fill where native_dropout bernoulli normal uniform gelu mish hardswish hardtanh "
    "leaky_relu log_sigmoid_forward prelu_kernel rrelu_with_noise floor_divide rsub complex polar "
    "view_as_real view_as_complex and or xor iand ior stack"
)
PRODUCTS = _named("mm addmm bmm baddbmm mv addmv cdist_forward")
# These rank or normalize what lies along their dimension.
COMPARING = _named(
    "softmax log_softmax safe_softmax logsumexp topk sort kthvalue median cumsum cumprod flip roll "
    "var std var_mean std_mean"
)
ALONG_A_DIM = COMPARING | _named(
    "sum mean prod amax amin max min argmax argmin any all linalg_vector_norm glu cat slice select split "
    "split_with_sizes unbind gather index_select scatter scatter_add"
)
ON_THE_LAST_DIMS = _named(
    "native_layer_norm fused_rms_norm tril triu constant_pad_nd scaled_dot_product_flash_attention "
    "scaled_dot_product_flash_attention_for_cpu scaled_dot_product_efficient_attention "
    "scaled_dot_product_cudnn_attention"
)
BATCH_NORMS = _named("native_batch_norm native_batch_norm_legit cudnn_batch_norm")
RECURRENT = _named("mkldnn_rnn_layer cudnn_rnn")
BATCH_FIRST = _named(
    "convolution native_group_norm pixel_shuffle pixel_unshuffle im2col col2im grid_sampler_2d "
    "grid_sampler_3d thnn_fused_lstm_cell thnn_fused_gru_cell upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d"
) | {
    name.format(dims)
    for name in _named(
        "avg_pool{}d adaptive_avg_pool{}d adaptive_max_pool{}d max_pool{}d_with_indices upsample_nearest{}d "
        "upsample_nearest_exact{}d reflection_pad{}d replication_pad{}d"
    )
    for dims in (1, 2, 3)
}
# Their means are over the labels that count, and they also return how many did.
COUNTING_LOSSES = _named("nll_loss_forward nll_loss2d_forward")
WHAT_IS_COUNTED = ("target", "weight", "ignore_index")
LOSSES = COUNTING_LOSSES | _named(
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits "
    "soft_margin_loss multi_margin_loss"
)
# They change each element of some lists of tensors by itself.
FUSED_OVER_LISTS = _named(
    "fused_adam fused_adamw fused_sgd fused_adagrad amp_foreach_non_finite_check_and_unscale"
)
# The arguments that say how large a tensor is, and so may follow the batch's size.
SIZE_ARGUMENTS = _named("size shape stride repeats start end split_size split_sizes N")


@cache
def name_of(operator: Any) -> str:
    """`softmax` for `aten._softmax`, and `add` for `aten.add_`. Other libraries' names keep their prefix."""
    name = operator.overloadpacket.__name__.strip("_").removeprefix("unsafe_split").strip("_")
    name = {"": "split", "with_sizes": "split_with_sizes", "unsafe_index": "index"}.get(name, name)
    return name if operator.namespace == "aten" else f"{operator.namespace}.{name}"


@cache
def costly_kind(operator: Any) -> str:
    """`ATTENTION` or `PRODUCT`, which takes in convolutions. For any other operator, it is empty."""
    name = name_of(operator)
    if written_arguments(operator) or is_composite(operator) or "backward" in name:
        return ""
    if name.startswith("scaled_dot_product"):
        return ATTENTION
    return PRODUCT if name in PRODUCTS or name in ("convolution", "grouped_mm") else ""


def draws_noise(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """torch tags attention as random even without dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in operator.tags
    return is_tagged and bool(arguments_by_name(operator, args, kwargs).get("dropout_p", True))


def overwritten_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not (names := written_arguments(operator)):
        return []
    values = map(arguments_by_name(operator, args, kwargs).get, names)
    lists = (each if isinstance(each, list | tuple) else [each] for each in values)
    return [each for listed in lists for each in listed if isinstance(each, torch.Tensor)]


def is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags


@cache
def is_view(operator: Any) -> bool:
    """Whether its result shares the memory of its first argument, and no value is touched."""
    is_unmarked = operator.overloadpacket.__name__.startswith(("_unsafe_view", "unsafe_split"))
    return operator.is_view or is_unmarked or torch.Tag.inplace_view in operator.tags


@cache
def is_composite(operator: Any) -> bool:
    """Whether torch defines it by other operators."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return operator.namespace != "prim" and torch._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), key
    )


@cache
def returns_one_tensor(operator: Any) -> bool:
    return [str(each.type) for each in operator._schema.returns] == ["Tensor"]


def one_tensor_at_a_time(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a foreach operator as torch's loop over its lists."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@cache
def written_arguments(operator: Any) -> list[str]:
    """Those whose values it overwrites."""
    arguments = () if torch.Tag.inplace_view in operator.tags else operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def arguments_by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
        for index, each in enumerate(operator._schema.arguments)
    }
