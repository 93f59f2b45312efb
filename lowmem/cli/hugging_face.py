"""A transformers model from its config alone, with a made-up batch for its task."""

import inspect
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.errors import ConfigError

_LABEL_PER_SAMPLE = ("SequenceClassification", "ImageClassification", "AudioClassification")
_LABEL_PER_TOKEN = ("CausalLM", "MaskedLM", "LMHeadModel", "ConditionalGeneration", "TokenClassification")


def hugging_face_job(transformers: Any, name: str, options: Namespace) -> dict[str, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the config of {name!r}: {str(error).splitlines()[0]} "
            "Give a model's name on the Hugging Face Hub, or a folder that holds its config.json."
        ) from None
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # A decoder that classifies needs one to find each text's end.
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    model = (
        kind(config)
        if kind is not None and is_model
        else transformers.AutoModel.from_config(config, dtype=torch.float32)
    )
    main_input = _main_input(model, options)
    batch, task = {model.main_input_name: main_input}, type(model).__name__
    tokens = main_input if model.main_input_name == "input_ids" else _tokens(model, len(main_input), options)
    trains = not getattr(options, "inference", False)
    if trains and task.endswith(_LABEL_PER_SAMPLE):
        labels = torch.zeros(len(main_input), dtype=torch.long if config.num_labels > 1 else torch.float32)
        return {"model": model, "batch": batch | {"labels": labels}}
    if trains and task.endswith(_LABEL_PER_TOKEN):
        return {"model": model, "batch": batch | {"labels": tokens}}
    accepted = inspect.signature(model.forward).parameters
    if "pixel_values" in accepted and "pixel_values" not in batch and hasattr(config, "vision_config"):
        side = config.vision_config.image_size  # Two towers, as in CLIP.
        batch["pixel_values"] = torch.randn(len(main_input), 3, side, side)
    if "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = tokens
    return {"model": model, "batch": batch, **({"forward_fn": _mean_output} if trains else {})}


def _mean_output(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Stands in for the loss of a model that has none."""
    loss: Tensor = model(**batch)[0].float().mean()
    return loss


def _tokens(model: Any, samples: int, options: Namespace) -> Tensor:
    config = getattr(model.config, "text_config", model.config)
    longest = getattr(config, "max_target_positions", None) or getattr(
        config, "max_position_embeddings", None
    )
    rotary = any(getattr(config, name, None) for name in ("rope_parameters", "rope_theta"))
    if longest and not rotary and (options.seq_len or 0) > longest:
        raise ConfigError(f"This model has only {longest} positions. Give a --seq-len of at most that.")
    tokens = torch.full((samples, options.seq_len or min(512, longest or 512)), 3)
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < config.vocab_size:
        tokens[:, -1] = end  # Some heads read the last token of a text.
    return tokens


def _main_input(model: Any, options: Namespace) -> Tensor:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        if options.input_shape is not None:
            raise ConfigError("--input-shape is for images. Use --seq-len for a text model.")
        return _tokens(model, options.batch_size or 4, options)
    side = getattr(config, "image_size", 224)
    shapes = {
        "pixel_values": (
            getattr(config, "num_channels", 3),
            *(side if isinstance(side, list | tuple) else [side] * 2),
        ),
        "input_features": (
            getattr(config, "num_mel_bins", 80),
            2 * getattr(config, "max_source_positions", 1500),
        ),
        "input_values": (160_000,),
    }
    shape = options.input_shape or shapes.get(name)
    if shape is None:
        raise ConfigError(
            f"lowmem does not know the shape of this model's {name}. Give it with --input-shape."
        )
    return torch.randn(options.batch_size or (32 if name == "pixel_values" else 4), *shape)
