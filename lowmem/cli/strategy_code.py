"""Reads strategies written as Python, without ever evaluating the text."""

import ast
import difflib
import re
from typing import Any

import torch

import lowmem
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError

_DTYPES = {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16}
_DTYPES |= {"float16": torch.float16, "fp16": torch.float16, "half": torch.float16}
_EXAMPLE = "Write them as in Python, like \"CheckpointBlocks('layer1.*'), Autocast(torch.bfloat16)\"."


def parse_named(text: str) -> tuple[str, list[Strategy]]:
    """`name=code`, or code that is its own name."""
    match = re.fullmatch(r"([^=(\[]+)=(.*)", text, re.DOTALL)
    name, code = (match[1].strip(), match[2]) if match else (text.strip() or "plain", text)
    return name, parse_strategies(code)


def parse_strategies(code: str) -> list[Strategy]:
    # So that a line of advice can be pasted whole.
    code = code.strip().removeprefix("strategies=")
    try:
        tree = ast.parse(code or "[]", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ConfigError(f"Cannot read the strategies {code!r}. {_EXAMPLE}") from None
    return [_strategy(node) for node in (tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree])]


def _known() -> dict[str, Any]:
    public = {name: getattr(lowmem, name) for name in lowmem.__all__}
    return {name: kind for name, kind in public.items() if Strategy in getattr(kind, "__bases__", ())}


def _strategy(node: ast.expr) -> Strategy:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name, known = ast.unparse(call.func).removeprefix("lowmem."), _known()
    if name not in known:
        choices = difflib.get_close_matches(name, known, n=2) or sorted(known)
        raise ConfigError(f"{name!r} is not a strategy. Use {' or '.join(choices)}.")
    args = [_value(each) for each in call.args]
    kwargs = {str(each.arg): _value(each.value) for each in call.keywords}
    try:
        strategy: Strategy = known[name](*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"Cannot build {ast.unparse(node)}: {error}. {_EXAMPLE}") from None
    return strategy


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
