"""The command line's arguments. This file imports no torch, so that --help answers at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

_MODELS = """models:
  torchvision:resnet18     a torchvision classifier, segmenter or detector
  timm:NAME                a timm model
  hf:NAME                  a Hugging Face model's config, by name or folder, with random weights
  file.py:function         returns (model, batch), (model, batch, loss_fn), or a dict of lowmem.profile's
                           arguments
"""
_COMMANDS = {
    "profile": "run real steps and show where the memory goes",
    "estimate": "show the same without allocating, for a model of any size",
    "plan": "find the fastest strategies that fit a budget, also without allocating",
    "compare": "show peak, time and exactness for several sets of strategies",
}


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lowmem: {message}. See `{self.prog} --help`.\n")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(_count(size.strip()) for size in text.replace("x", ",").split(","))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lowmem", description="See what fills a model's memory, and what would help.")
    parser.set_defaults(inference=False, fit=None)  # Only some commands have these.
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_MODELS,
            formatter_class=argparse.RawTextHelpFormatter,
        )
        add = command.add_argument
        add("model", help="see below")
        several = "; repeat it for each set, with NAME= in front if you like" if name == "compare" else ""
        add(
            "-s",
            "--strategies",
            action="append",
            default=[],
            metavar="CODE",
            help=f"like 'Autocast(), CheckpointBlocks()'{several}",
        )
        add("-b", "--batch-size", type=_count, metavar="N", help="default: 32 images, or 4 sequences")
        add("--input-shape", type=_shape, metavar="C,H,W", help="of one image; default: the model's own")
        add("--seq-len", type=_count, metavar="N", help="tokens in a sequence; default: up to 512")
        add(
            "--optimizer",
            choices=["adamw", "adam", "sgd", "rmsprop"],
            help="default: adamw; sgd has momentum",
        )
        add("--dtype", choices=["fp32", "bf16", "fp16"], help="of the weights; default: the config's own")
        add("--lora", type=_count, metavar="RANK", help="train only LoRA adapters, on all linear layers")
        add(
            "--4bit", action="store_true", dest="four_bit", help="keep linear layers in 4 bits, as QLoRA does"
        )
        needs_no_gpu = "; cuda needs no GPU" if name in ("estimate", "plan") else ""
        add("--device", help=f"default: the best one available{needs_no_gpu}")
        if name == "plan":
            add(
                "--budget",
                default="auto",
                metavar="SIZE",
                help="like 8GiB, or min; default: auto, what is free",
            )
            add("--lossy", action="store_true", help="also consider 16 bits and quantization")
        if name in ("profile", "estimate"):
            add("--inference", action="store_true", help="one forward without gradients")
        if name == "estimate":
            add("--fit", metavar="SIZE", help="also find the largest batch that fits, like 8GiB")
        add("--json", action="store_true", help="print JSON in place of tables")
        add("--plot", metavar="PATH", help="save a picture, as .png or .svg")
        add("--traceback", action="store_true", help="show an error's whole traceback")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from lowmem.cli.commands import run
    from lowmem.errors import LowmemError

    try:
        print(run(options), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if options.traceback:
            raise
        text = " ".join([str(error), *getattr(error, "__notes__", ())])
        if not isinstance(error, LowmemError):
            text = f"{type(error).__name__}: {text} (--traceback shows where)"
        print("lowmem:", *text.split(), file=sys.stderr)
        return 1
    return 0
