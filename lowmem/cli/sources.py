"""Turns `torchvision:resnet18` and the like into a model, a batch and a loss."""

import difflib
import inspect
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowmem.base.nested import children, describe
from lowmem.cli.adapting import DTYPES, adapt, cast_batch, optional_package
from lowmem.errors import ConfigError
from lowmem.reports.profiling import profile

_OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "rmsprop": partial(torch.optim.RMSprop, lr=1e-4),
}
_LABEL_PER_SAMPLE = ("SequenceClassification", "ImageClassification", "AudioClassification")
_LABEL_PER_TOKEN = ("CausalLM", "MaskedLM", "LMHeadModel", "ConditionalGeneration", "TokenClassification")


def load(options: Namespace, *, on_meta: bool = False) -> dict[str, Any]:
    """Return the keyword arguments of `profile`."""
    build, job = _builder(options), None
    if on_meta:
        # Code that needs values while it builds, as when it loads weights, gets a second, real run.
        with suppress(RuntimeError, TypeError), torch.device("meta"):
            job = build()
    job = job or build()
    adapt(job, options)
    if options.optimizer is not None:
        job["optimizer"] = _OPTIMIZERS[options.optimizer](job["model"].parameters())
    if options.device is not None:
        job["device"] = options.device
    return job


def _builder(options: Namespace) -> Callable[[], dict[str, Any]]:
    source, _, name = options.model.partition(":")
    libraries = {
        "torchvision": ("torchvision", _torchvision_job),
        "timm": ("timm", _timm_job),
        "hf": ("transformers", _hugging_face_job),
    }
    if source in libraries and name:
        package, job = libraries[source]
        return partial(job, optional_package(package, f"{source}: models need"), name, options)
    path, _, name = options.model.rpartition(":")
    if not path.endswith(".py"):
        raise ConfigError(
            f"{options.model!r} does not name a model. "
            "Write torchvision:NAME, timm:NAME, hf:NAME or file.py:function."
        )
    return partial(_file_job, _function_in(Path(path), name), options)


def _require_name(name: str, names: list[str], library: str) -> None:
    if name not in names:
        nearest = difflib.get_close_matches(name, names, n=4, cutoff=0)
        raise ConfigError(f"{library} has no {name!r}. The nearest names are {', '.join(nearest) or 'none'}.")


def _images(options: Namespace, shape: tuple[int, ...], samples: int = 32) -> Tensor:
    if options.seq_len is not None:
        raise ConfigError("--seq-len is for text models. Use --input-shape for images.")
    return torch.rand(options.batch_size or samples, *(options.input_shape or shape))


def _classifier_job(model: nn.Module, images: Tensor, options: Namespace) -> dict[str, Any]:
    if options.inference:
        return {"model": model, "batch": images}
    classes = images.new_zeros(len(images), dtype=torch.long)
    return {"model": model, "batch": (images, classes), "loss_fn": _class_loss}


def _class_loss(output: Any, classes: Tensor) -> Tensor:
    """Sum the cross-entropy of each head, which may be auxiliary or per-pixel."""
    heads = children(output) if isinstance(output, Mapping | tuple) else None
    losses = [
        F.cross_entropy(head, classes.view(-1, *[1] * (head.ndim - 2)).expand(-1, *head.shape[2:]))
        for head in heads or [output]
        if head is not None
    ]
    return sum(losses[1:], losses[0])


def _torchvision_job(torchvision: Any, name: str, options: Namespace) -> dict[str, Any]:
    models = torchvision.models
    _require_name(name, models.list_models(), "torchvision")
    builder = models.get_model_builder(name)
    # Detectors and segmenters would download their backbone's weights.
    has_backbone = "weights_backbone" in inspect.signature(builder).parameters
    model = builder(weights_backbone=None) if has_backbone else builder()
    if name in models.list_models(models.detection):
        return _detector_job(model, list(_images(options, (3, 320, 320), samples=2)), options)
    if name in models.list_models(models.video):
        return _classifier_job(model, _images(options, (3, 16, 224, 224), samples=2), options)
    side = getattr(model, "image_size", 299 if name.startswith("inception") else 224)
    return _classifier_job(model, _images(options, (3, side, side)), options)


def _detector_job(model: nn.Module, images: list[Tensor], options: Namespace) -> dict[str, Any]:
    if options.inference:
        return {"model": model, "batch": (images,)}
    height, width = images[0].shape[-2:]
    target = {
        "boxes": torch.tensor([[0.25 * width, 0.25 * height, 0.75 * width, 0.75 * height]]),
        "labels": torch.ones(1, dtype=torch.long),
        "masks": torch.ones(1, height, width, dtype=torch.uint8),
        "keypoints": torch.tensor([width / 2, height / 2, 1.0]).repeat(1, 17, 1),
    }
    batch = images, [dict(target) for _ in images]
    return {"model": model, "batch": batch, "forward_fn": lambda model, batch: sum(model(*batch).values())}


def _timm_job(timm: Any, name: str, options: Namespace) -> dict[str, Any]:
    _require_name(name.partition(".")[0], timm.list_models(), "timm")
    model = timm.create_model(name)
    shape = model.pretrained_cfg.get("input_size", (3, 224, 224))
    return _classifier_job(model, _images(options, shape), options)


def _hugging_face_job(transformers: Any, name: str, options: Namespace) -> dict[str, Any]:
    """Build the model from its config alone, with a made-up batch for its task."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the config of {name!r}: {str(error).splitlines()[0]} "
            "Give a model's name on the Hugging Face Hub, or a folder that holds its config.json."
        ) from None
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # A decoder that classifies needs one to find each text's end.
    dtype = DTYPES[options.dtype] if options.dtype else _dtype_of(config)
    job = _task_job(_from_config(transformers, config, dtype), options)
    return job | {"batch": cast_batch(job["batch"], dtype)}


def _dtype_of(config: Any) -> torch.dtype:
    named = (getattr(each, "dtype", None) for each in (config, getattr(config, "text_config", None)))
    return next(
        (each for each in named if isinstance(each, torch.dtype) and each in DTYPES.values()), torch.float32
    )


def _from_config(transformers: Any, config: Any, dtype: torch.dtype) -> Any:
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return transformers.AutoModel.from_config(config, dtype=dtype)
    # Its parts read their dtype from their own configs. A cast afterwards would round the buffers too.
    for each in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        each.dtype = dtype
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return kind(config)
    finally:
        torch.set_default_dtype(before)


def _task_job(model: Any, options: Namespace) -> dict[str, Any]:
    config = model.config
    main_input = _main_input(model, options)
    batch, task = {model.main_input_name: main_input}, type(model).__name__
    tokens = main_input if model.main_input_name == "input_ids" else _tokens(model, len(main_input), options)
    trains = not options.inference
    if trains and task.endswith(_LABEL_PER_SAMPLE):
        labels = torch.zeros(len(main_input), dtype=torch.long if config.num_labels > 1 else torch.float32)
        return {"model": model, "batch": batch | {"labels": labels}}
    if trains and task.endswith(_LABEL_PER_TOKEN):
        return {"model": model, "batch": batch | {"labels": tokens}}
    accepted = inspect.signature(model.forward).parameters
    if "pixel_values" in accepted and "pixel_values" not in batch and hasattr(config, "vision_config"):
        side = config.vision_config.image_size  # The model has two towers, as CLIP does.
        batch["pixel_values"] = torch.randn(len(main_input), 3, side, side)
    if "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = tokens
    return {"model": model, "batch": batch, **({"forward_fn": _mean_output} if trains else {})}


def _mean_output(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Stands in for the loss of a model that has none."""
    return model(**batch)[0].float().mean()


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
    sides = side if isinstance(side, list | tuple) else [side] * 2
    frames = 2 * getattr(config, "max_source_positions", 1500)
    shapes = {
        "pixel_values": (getattr(config, "num_channels", 3), *sides),
        "input_features": (getattr(config, "num_mel_bins", 80), frames),
        "input_values": (160_000,),
    }
    shape = options.input_shape or shapes.get(name)
    if shape is None:
        raise ConfigError(
            f"lowmem does not know the shape of this model's {name}. Give it with --input-shape."
        )
    return torch.randn(options.batch_size or (32 if name == "pixel_values" else 4), *shape)


def _function_in(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise ConfigError(f"There is no file {str(path)!r}. Give its path from the current folder.")
    sys.path.insert(0, str(path.resolve().parent))  # The file's own imports need this.
    contents = runpy.run_path(str(path), run_name=path.stem)
    _require_name(name, [key for key, value in contents.items() if callable(value)], str(path))
    return contents[name]


def _file_job(function: Callable[..., Any], options: Namespace) -> dict[str, Any]:
    given = {
        key: value for key in ("batch_size", "input_shape", "seq_len") if (value := getattr(options, key))
    }
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        raise ConfigError(
            f"Cannot call {options.model}: {error}. It is passed --batch-size, --input-shape and --seq-len "
            "as batch_size, input_shape and seq_len where you give them, and nothing else."
        ) from None
    result = function(**given)
    if isinstance(result, tuple) and len(result) in (2, 3):
        result = dict(zip(("model", "batch", "loss_fn"), result, strict=False))
    allowed = set(inspect.signature(profile).parameters)
    if not (isinstance(result, Mapping) and {"model", "batch"} <= set(result) <= allowed):
        raise ConfigError(
            f"{options.model} returned {describe(result)}. Return (model, batch), (model, batch, loss_fn), "
            "or a dict of lowmem.profile's arguments."
        )
    return dict(result)
