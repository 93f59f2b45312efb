"""Code that was written for release 0.1.0 must go on working. Compatible additions need no new recording."""

import json

import pytest

import lowmem
from tests.released import surface
from tests.released.jobs import FIXTURES

RELEASED = json.loads((FIXTURES / "api.json").read_text())


@pytest.mark.parametrize("part", RELEASED)
def test_the_released_api_still_holds(part):
    assert list(surface.breaks(RELEASED[part], surface.PARTS[part]())) == []


def test_the_version_can_be_read():
    assert isinstance(lowmem.__version__, str)


def changes(old, new):
    return list(surface.breaks(*({"parameters": surface.parameters(each)} for each in (old, new))))


def released(a, b=1, *, c, d=2): ...


@pytest.mark.parametrize(
    "later",
    [
        released,
        lambda a, b=1, new=0, *, c, d=2: None,
        lambda a, b=1, *, c, d=2, new=0: None,
        lambda a=0, b=1, *, c=0, d=2: None,
        lambda a, b=1, *more, c, d=2, **settings: None,
    ],
)
def test_a_compatible_signature_passes(later):
    assert changes(released, later) == []


@pytest.mark.parametrize(
    "later",
    [
        lambda a, *, c, d=2: None,
        lambda renamed, b=1, *, c, d=2: None,
        lambda b=1, a=0, *, c, d=2: None,
        lambda a, b=1, *, d=2, c: None,
        lambda a, new=0, b=1, *, c, d=2: None,
        lambda a, b=2, *, c, d=2: None,
        lambda a, b, *, c, d=2: None,
        lambda a, *, b=1, c, d=2: None,
        lambda a, /, b=1, *, c, d=2: None,
        lambda a, b=1, *, c, d=2, new: None,
    ],
)
def test_a_breaking_signature_fails(later):
    assert changes(released, later)


def test_a_new_parameter_may_not_come_before_a_variadic_one():
    assert changes(lambda *blocks: None, lambda new=0, *blocks: None)


def test_names_may_be_added_but_not_removed_or_changed():
    old = {"Plan": {"code": "attribute"}}
    assert not list(surface.breaks(old, {"Plan": {"code": "attribute", "new": "attribute"}, "New": {}}))
    assert list(surface.breaks(old, {"Plan": {}})) == ["/Plan/code is gone."]
    assert list(surface.breaks(old, {"Plan": {"code": {"parameters": []}}}))
