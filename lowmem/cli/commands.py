"""Runs a parsed command line. Strategies are written as Python there, and that text is never evaluated."""

import ast
import difflib
import json
import re
import sys
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

import torch

import lowmem
from lowmem.base.devices import free_host_bytes, is_absent_gpu
from lowmem.base.display import check_plot_path
from lowmem.base.sizes import parse_size
from lowmem.base.tensors import size_in_bytes
from lowmem.cli.sources import load
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError, LowmemWarning
from lowmem.planning.budgets import parse_budget
from lowmem.trials.parking import USABLE_SHARE
from lowmem.trials.recording import Untraceable

_DEFAULT_SETS = ["CheckpointSequential()", "Autocast()", "CheckpointSequential(), Autocast()"]
_DTYPES = {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16}
_DTYPES |= {"float16": torch.float16, "fp16": torch.float16, "half": torch.float16}
_EXAMPLE = "Write them as in Python, like \"CheckpointBlocks('layer1.*'), Autocast(torch.bfloat16)\"."


def run(options: Namespace) -> str:
    """Return the text to print."""
    if options.plot is not None:
        check_plot_path(options.plot)
    # A model's own prints must not end up inside the JSON.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        show = warnings.showwarning

        def show_briefly(message: Any, category: type[Warning], *where: Any) -> None:
            if issubclass(category, LowmemWarning):
                print(f"lowmem: warning: {message}", file=sys.stderr)
            else:
                show(message, category, *where)

        warnings.showwarning = show_briefly  # type: ignore[assignment]
        size = None if options.fit is None else parse_size(options.fit)
        result = _compare(options) if options.command == "compare" else _examine(options)
        if options.plot is not None:
            result.plot(options.plot)
        largest = {} if size is None else {"largest_batch": result.largest_batch(size)}
        if options.json:
            return json.dumps(result.to_dict() | largest)
        notes = (f"The largest batch that fits in {options.fit} is {count:,}." for count in largest.values())
        return "\n\n".join([str(result), *notes])


def _compare(options: Namespace) -> Any:
    sets = dict(map(parse_named, options.strategies or _DEFAULT_SETS))
    given: dict[str, Any] = {"strategies": sets if [] in sets.values() else {"plain": [], **sets}}
    return lowmem.compare(**load(options) | given)


def _examine(options: Namespace) -> Any:
    """Call `profile`, `estimate` or `plan`. The command line overrides what the model's file gives."""
    given: dict[str, Any] = {"inference": True} if options.inference else {}
    if options.strategies:
        given["strategies"] = [each for code in options.strategies for each in parse_strategies(code)]
    if options.command == "plan":
        return _plan(options, given | {"budget": parse_budget(options.budget), "lossy": options.lossy})
    return getattr(lowmem, options.command)(**load(options, on_meta=options.command == "estimate") | given)


def _plan(options: Namespace, given: dict[str, Any]) -> Any:
    """A model that reads values, as a detector does, is built after all if this machine can run it."""
    job = load(options, on_meta=True)
    try:
        return lowmem.plan(**job | given)
    except Untraceable:
        size = sum(map(size_in_bytes, job["model"].parameters()))
        if is_absent_gpu(job.get("device")) or size > USABLE_SHARE * free_host_bytes():
            raise
    return lowmem.plan(**load(options) | given)


def parse_named(text: str) -> tuple[str, list[Strategy]]:
    """Read `name=code`, or code that is its own name."""
    match = re.fullmatch(r"([^=(\[]+)=(.*)", text, re.DOTALL)
    name, code = (match[1].strip(), match[2]) if match else (text.strip() or "plain", text)
    return name, parse_strategies(code)


def parse_strategies(code: str) -> list[Strategy]:
    code = code.strip().removeprefix("strategies=")  # A line of advice can be pasted whole.
    try:
        tree = ast.parse(code or "[]", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ConfigError(f"Cannot read the strategies {code!r}. {_EXAMPLE}") from None
    return [_strategy(node) for node in (tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree])]


def _strategy(node: ast.expr) -> Strategy:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    known = [name for name in lowmem.__all__ if Strategy in getattr(getattr(lowmem, name), "__bases__", ())]
    if (name := ast.unparse(call.func).removeprefix("lowmem.")) not in known:
        choices = difflib.get_close_matches(name, known, n=2) or sorted(known)
        raise ConfigError(f"{name!r} is not a strategy. Use {' or '.join(choices)}.")
    args = [_value(each) for each in call.args]
    kwargs = {str(each.arg): _value(each.value) for each in call.keywords}
    try:
        return getattr(lowmem, name)(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"Cannot build {ast.unparse(node)}: {error}. {_EXAMPLE}") from None


def _value(node: ast.expr) -> Any:
    text = ast.unparse(node)
    if (dtype := _DTYPES.get(text.removeprefix("torch."))) is not None:
        return dtype
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ConfigError(
            f"{text!r} is not a number, string, list or 16-bit dtype, and code is not run. {_EXAMPLE}"
        ) from None
