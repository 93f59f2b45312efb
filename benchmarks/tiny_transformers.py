"""Shrinks each language and vision-language architecture of transformers, and makes a batch for it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
SAMPLES, TOKENS, VOCABULARY, WIDTH, LAYERS, MOST_PARAMETERS = 4, 24, 256, 64, 2, 20_000_000
_SIZES = {
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    128: "intermediate_size d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size n_inner dff "
    "intermediate_size_mlp dense_intermediate_size mlp_dim hidden_dim",
    WIDTH: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size "
    "projection_dim lru_width attention_hidden_size dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "expert_ffn_hidden_size kv_lora_rank",
    16: "head_dim d_kv d_head v_head_dim state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads num_experts "
    "decoder_attention_heads num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "depth num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configurations leave these for a checkpoint to give.
_IF_UNSET = {"head_dim": 16, "num_key_value_heads": 4, "num_experts_per_tok": 2}


def names() -> list[str]:
    """Such as `causal/llama`."""
    return [f"{task}/{kind}" for task, kinds in TASKS.items() for kind in kinds]


def _shrunk(settings: dict[str, Any], special: dict[int, int]) -> dict[str, Any]:
    """`special` gives each special token a place at the end of the small vocabulary."""
    depths = [value for name, value in settings.items() if "layer" in name and _SMALL.get(name) == LAYERS]
    has_three_axes = str(settings.get("model_type")).startswith(("qwen2_vl_t", "qwen2_5_vl_t", "glm4v_t"))
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            value = _shrunk(value, special)
        elif name == "head_dim" and value and value == settings.get("qk_rope_head_dim"):
            value = _SMALL["qk_rope_head_dim"]
        elif value is None and name in _IF_UNSET:
            value = _IF_UNSET[name]
        elif type(value) is int and name in _SMALL:
            value = min(value, _SMALL[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")) and value > 3:
            value = special.setdefault(value, VOCABULARY - 1 - len(special))
        elif isinstance(value, list) and len(value) in depths:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = (kinds * LAYERS)[:LAYERS]
        elif name == "image_size" and type(value) is int and type(settings.get("patch_size")) is int:
            value = 4 * settings["patch_size"]
        elif "drop" in name and type(value) is float:
            value = 0.0  # A split batch draws other masks.
        elif name == "rope_parameters" and value and ("mrope_section" in value or has_three_axes):
            value = value | {"mrope_section": [2, 3, 3]}
        small[name] = value
    if settings.get("is_encoder_decoder") and small.get("decoder_start_token_id") is None:
        small["decoder_start_token_id"] = 0
    return small


def build(name: str) -> nn.Module:
    """Return a model that has never been called. It raises if the architecture cannot be shrunk."""
    task, kind = name.split("/")
    model_class = getattr(transformers, TASKS[task][kind])
    config_class = model_class.config_class
    config = config_class.from_dict(_shrunk(config_class().to_dict(), {}))
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    return model_class(config).train()


def _images(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield one image for each sample, in each of the layouts that the architectures use."""
    vision, takes = model.config.vision_config, inspect.signature(model.forward).parameters
    if "image_grid_thw" in takes:
        patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        grid = torch.tensor([[1, 4, 4]] * SAMPLES)
        yield {"pixel_values": torch.randn(SAMPLES * 16, patch), "image_grid_thw": grid}
    size = vision.image_size
    for shape in [(SAMPLES, 3, size, size), (SAMPLES, 1, 3, size, size)]:
        yield {"pixel_values": torch.randn(shape)}
        yield {"pixel_values": torch.randn(shape), "image_sizes": torch.tensor([[size, size]] * SAMPLES)}


def batches_to_try(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield batches with images first, if it may take them, and one of text alone last."""
    torch.manual_seed(1)
    tokens = torch.randint(4, VOCABULARY // 2, (SAMPLES, TOKENS))
    labels = tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -100)  # The samples' counts differ.
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
    with suppress(AttributeError, TypeError):
        for images in _images(model):
            for count in (16, 4, 1, 17, 0):  # How many tokens stand for an image.
                marked, stands = tokens.clone(), torch.zeros_like(tokens)
                if count:
                    marked[:, 1 : 1 + count] = getattr(model.config, "image_token_id", 3)
                    stands[:, 1 : 1 + count] = 1
                yield text | images | {"input_ids": marked}
                if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
                    yield text | images | {"input_ids": marked, "mm_token_type_ids": stands}
    yield text
