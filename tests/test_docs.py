"""The manual matches the package, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import lowmem

ROOT = Path(__file__).parents[1]
SHARED = "loss_fn=None, forward_fn=None, optimizer=None, max_grad_norm=None, device=None"
ENTRIES = re.findall(r"`([\w.]+)(\([^`]*\))?`", (ROOT / "docs/api.md").read_text())


def written(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def test_the_reference_has_every_public_name():
    members = [f"{kind}.{name}" for kind in ("Trainer", "Runner") for name in vars(getattr(lowmem, kind))]
    public = {*lowmem.__all__, *(name for name in members if "._" not in name)}
    assert public <= {name for name, _ in ENTRIES}


def test_the_reference_has_the_real_signatures():
    calls = [(name, text) for name, text in ENTRIES if text and name.split(".")[0] in lowmem.__all__]
    assert len(calls) > 30
    for name, text in calls:
        assert text.replace("...", SHARED) == written(eval(name, vars(lowmem))), name


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)$", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
