"""Describes the public API as plain data, and finds what a later description has broken."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import lowmem

_PROTOCOLS = ("__bool__", "__getitem__", "__iter__", "__len__", "_repr_html_")
# Only lowmem builds these, so their constructors are not public.
_RESULTS = ("Comparison", "History", "MemoryReport", "Plan", "Runner", "Verdict")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}

# runpy is what `python -m` calls. One process serves every command, since each would import torch.
_HELP = """
import contextlib, io, json, re, runpy, sys

def help_of(*command):
    sys.argv = ["lowmem", *command, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            runpy.run_module("lowmem", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, stop.code
    return re.sub("\\x1b\\\\[[0-9;]*m", "", text.getvalue())

commands = re.search("{(.*?)}", help_of())[1].split(",")
print(json.dumps({command: help_of(command) for command in commands}))
"""


def parameters(function):
    """Each is its name, its kind and, if it has one, its default."""
    return [
        f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def _members(kind, instance=None):
    """A property, a field and an attribute read alike, so one may become another."""
    names = {*dir(kind), *getattr(instance, "__dict__", ())}
    names |= {each.name for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    found = {}
    for name in sorted(each for each in names if not each.startswith("_") or each in _PROTOCOLS):
        owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
        if owner.__module__ == "builtins":  # These differ between versions of Python.
            continue
        member = inspect.getattr_static(kind, name, None)
        is_method = callable(member) and not isinstance(member, cached_property)
        if name in _PROTOCOLS or owner is Mapping:
            found[name] = "method"
        else:
            found[name] = {"parameters": parameters(member)[1:]} if is_method else "attribute"
    return found


def _bases(kind):
    exported = [getattr(lowmem, name) for name in lowmem.__all__]
    public = ("builtins", "collections.abc")
    return {base.__name__: True for base in kind.__mro__[1:] if base in exported or base.__module__ in public}


def names():
    instances = [
        lowmem.BudgetError("message", 1),
        lowmem.EarlyStopping(1),
        lowmem.LogTo(),
        lowmem.SaveBest("best.safetensors"),
        lowmem.SaveState("state"),
        lowmem.Trainer(nn.Linear(1, 1), device="cpu"),
    ]
    instance_of, found = {type(each): each for each in instances}, {}
    for name in lowmem.__all__:
        value = getattr(lowmem, name)
        if not inspect.isclass(value):
            found[name] = {"parameters": parameters(value)} if callable(value) else {}
            continue
        found[name] = {"bases": _bases(value), "members": _members(value, instance_of.get(value))}
        if name not in _RESULTS and inspect.isfunction(value.__init__):
            # The signature hides a field's factory, whose result is the real default.
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            made = {each.name: each.default_factory for each in fields if callable(each.default_factory)}
            found[name]["parameters"] = [
                each.replace("<factory>", repr(made[key]())) if (key := each.split()[0]) in made else each
                for each in parameters(value.__init__)[1:]
            ]
        if dataclasses.is_dataclass(value) and name not in _RESULTS:
            found[name]["fields"] = {each.name: True for each in dataclasses.fields(value)}
            found[name]["frozen"] = value.__dataclass_params__.frozen
    return found


def strategies():
    kinds = {name: getattr(lowmem, name) for name in lowmem.__all__ if name != "Strategy"}
    # GradientAccumulation has no default form.
    required = {"GradientAccumulation": {"steps": 2}}
    found = {}
    for name, kind in kinds.items():
        if inspect.isclass(kind) and issubclass(kind, lowmem.Strategy):
            try:
                strategy = kind(**required.get(name, {}))
            except (TypeError, lowmem.ConfigError):  # A new strategy may need arguments.
                continue
            found[name] = {"repr": repr(strategy), "exact": strategy.exact}
    return found


def results():
    """Results are named by how they are reached, since the names of most of their classes are private."""
    model, batch = nn.Linear(4, 4), (torch.ones(2, 4), torch.zeros(2, 4))
    options = {"loss_fn": F.mse_loss, "device": "cpu"}
    report = lowmem.profile(model, batch, **options)
    comparison = lowmem.compare(model, batch, {"plain": []}, **options)
    verdict = lowmem.verify(model, batch, [], **options)
    plan = lowmem.plan(model, batch, "1GiB", **options)
    history = lowmem.Trainer(model, progress=False, **options).fit([batch], [batch])
    with lowmem.measure("cpu") as measurement:
        pass
    optimizer = torch.optim.SGD(model.parameters())
    with lowmem.apply(model, [], optimizer=optimizer, loss_fn=F.mse_loss) as runner:
        pass
    objects = {
        "apply()": runner,
        "compare()": comparison,
        "compare()[name]": comparison["plain"],
        "estimate()": lowmem.estimate(model, batch, **options),
        "fit()": history,
        "measure()": measurement,
        "plan()": plan,
        "plan().options[0]": plan.options[0],
        "profile()": report,
        "profile().advice[0]": report.advice[0],
        "profile().modules[0]": report.modules[0],
        "profile().peak": report.peak,
        "profile().rule_of_thumb[name]": report.rule_of_thumb["training"],
        "profile().timeline[0]": report.timeline[0],
        "verify()": verdict,
    }
    found = {}
    for name, value in objects.items():
        exported = [each for each in _RESULTS if isinstance(value, getattr(lowmem, each))]
        found[name] = {"is": dict.fromkeys(exported, True), "members": _members(type(value), value)}
        if isinstance(value, tuple):  # It may be unpacked, so its order and length count.
            found[name]["unpacks_to"] = list(value._fields)
    mappings = {
        "compare().to_dict()[name]": comparison.to_dict()["plain"],
        "fit().epochs[0]": history.epochs[0],
        "plan().to_dict()": plan.to_dict(),
        "profile().to_dict()": report.to_dict(),
        "verify().to_dict()": verdict.to_dict(),
    }
    return found | {name: _keys(value) for name, value in mappings.items()}


def _keys(value):
    if isinstance(value, list) and value:
        return _keys(value[0])
    return {key: _keys(each) for key, each in value.items()} if isinstance(value, dict) else {}


def command_line():
    # From this folder, the other process imports the same lowmem as this one.
    folder = Path(lowmem.__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", _HELP], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return {command: _arguments(text) for command, text in json.loads(run.stdout).items()}


def _arguments(text):
    usage, _, rest = text.partition("\n\n")
    # What is left of the usage without its brackets must be given. The first words name the command.
    required = re.sub(r"\[[^\]]*\]", "", usage).split()[3:]
    flags = {}
    for spellings, description in re.findall(r"^  (-\S+(?: \S+)*)(.*(?:\n {3,}.*)*)", rest, re.MULTILINE):
        choices, default = re.search("{(.*)}", spellings), re.search("default: ([^;,\n]*)", description)
        for flag in re.findall(r"(?:^|, )(-[\w-]+)", spellings):
            flags[flag] = {"takes_a_value": not spellings.split()[-1].startswith("-")}
            if choices:
                flags[flag]["choices"] = dict.fromkeys(choices[1].split(","), True)
            if default:
                flags[flag]["default"] = default[1]
    return {"required": required, "flags": flags}


PARTS = {"names": names, "strategies": strategies, "results": results, "command_line": command_line}


def breaks(old, new, where=""):
    """Yields a sentence for each change that could break code written for `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield f"{where} was {old}, and is {new}."
        return
    for key, value in old.items():
        if key not in new:
            yield f"{where}/{key} is gone."
        elif key == "parameters" and isinstance(value, list):
            yield from (f"{where}: {each}" for each in _broken_parameters(value, new[key]))
        else:
            yield from breaks(value, new[key], f"{where}/{key}")


def _parsed(described):
    found = {}
    for each in described:
        name, kind, *default = each.split(" ", 2)
        found[_VARIADIC.get(kind, name)] = kind, default  # No caller can name *args or **kwargs.
    return found


def _broken_parameters(old, new):
    old, new = _parsed(old), _parsed(new)
    for name, (kind, default) in old.items():
        if name not in new:
            yield f"{name} is gone."
        elif new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind}, and is {new[name][0]}."
        elif default and default != new[name][1]:
            yield f"{name} had the default {default}, and has {new[name][1]}."
    for name, (kind, default) in new.items():
        if name not in old and not default and kind not in _VARIADIC:
            yield f"{name} is new, and has no default."
    was, now = ([name for name, (kind, _) in each.items() if kind in _POSITIONAL] for each in (old, new))
    # A new positional parameter would take the first of what went to *args.
    if was != (now if "*" in old else now[: len(was)]):
        yield f"The positions were {was}, and are {now}."
    if [name for name in old if name in new] != [name for name in new if name in old]:
        yield f"The order was {list(old)}, and is {list(new)}."
