"""Turns `torchvision:resnet18` and the like into a model, a batch and a loss."""

import difflib
import importlib
import inspect
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowmem.base.nested import describe
from lowmem.cli.hugging_face import hugging_face_job
from lowmem.errors import ConfigError
from lowmem.reports.profiling import profile

_OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.9),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, lr=1e-4),
}


def load(options: Namespace, *, on_meta: bool) -> dict[str, Any]:
    """The keyword arguments of `profile`."""
    build, job = _builder(options), None
    if on_meta:
        # Code that needs values while it builds, as when it loads weights, gets a second, real run.
        with suppress(RuntimeError, TypeError), torch.device("meta"):
            job = build()
    job = job or build()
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
        "hf": ("transformers", hugging_face_job),
    }
    if source in libraries and name:
        package, job = libraries[source]
        try:
            library = importlib.import_module(package)
        except ImportError as error:
            raise ConfigError(
                f"{source}: models need {package} ({error}). Run: pip install {package}"
            ) from None
        return lambda: job(library, name, options)
    path, _, name = options.model.rpartition(":")
    if not path.endswith(".py"):
        raise ConfigError(
            f"{options.model!r} does not name a model. "
            "Write torchvision:NAME, timm:NAME, hf:NAME or file.py:function."
        )
    function = _function_in(Path(path), name)
    return lambda: _file_job(function, options)


def _require_name(name: str, names: list[str], library: str) -> None:
    if name not in names:
        nearest = difflib.get_close_matches(name, names, n=4, cutoff=0)
        raise ConfigError(f"{library} has no {name!r}. The nearest names are {', '.join(nearest) or 'none'}.")


def _images(options: Namespace, shape: tuple[int, ...], samples: int = 32) -> Tensor:
    if options.seq_len is not None:
        raise ConfigError("--seq-len is for text models. Use --input-shape for images.")
    return torch.rand(options.batch_size or samples, *(options.input_shape or shape))


def _classifier_job(model: nn.Module, images: Tensor, options: Namespace) -> dict[str, Any]:
    if getattr(options, "inference", False):
        return {"model": model, "batch": images}
    return {
        "model": model,
        "batch": (images, images.new_zeros(len(images), dtype=torch.long)),
        "loss_fn": _class_loss,
    }


def _class_loss(output: Any, classes: Tensor) -> Tensor:
    """Cross-entropy for each head, auxiliary or per-pixel."""
    heads = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
    )
    losses = [
        F.cross_entropy(head, classes.view(-1, *[1] * (head.ndim - 2)).expand(-1, *head.shape[2:]))
        for head in heads
        if head is not None
    ]
    return sum(losses[1:], losses[0])


def _torchvision_job(torchvision: Any, name: str, options: Namespace) -> dict[str, Any]:
    models = torchvision.models
    _require_name(name, models.list_models(), "torchvision")
    builder = models.get_model_builder(name)
    # Detectors and segmenters would download their backbone's weights.
    offline = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )
    model = builder(**offline)
    if name in models.list_models(models.detection):
        images = list(_images(options, (3, 320, 320), samples=2))
        return _detector_job(model, images, options)
    if name in models.list_models(models.video):
        return _classifier_job(model, _images(options, (3, 16, 224, 224), samples=2), options)
    side = getattr(model, "image_size", 299 if name.startswith("inception") else 224)
    return _classifier_job(model, _images(options, (3, side, side)), options)


def _detector_job(model: nn.Module, images: list[Tensor], options: Namespace) -> dict[str, Any]:
    if getattr(options, "inference", False):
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
    return _classifier_job(
        model, _images(options, model.pretrained_cfg.get("input_size", (3, 224, 224))), options
    )


def _function_in(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise ConfigError(f"There is no file {str(path)!r}. Give its path from the current folder.")
    sys.path.insert(0, str(path.resolve().parent))  # As `python file.py` would, for its own imports.
    contents = runpy.run_path(str(path), run_name=path.stem)
    _require_name(name, [key for key, value in contents.items() if callable(value)], str(path))
    function: Callable[..., Any] = contents[name]
    return function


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
