"""Every line of surface.txt is a promise to users. Lines may be added; none may change or go."""

import re
from importlib import import_module

import pytest

from tests import surface


def test_nothing_public_has_changed_or_gone_and_nothing_has_slipped_in():
    pinned, now = set(surface.PINNED.read_text().splitlines()), set(surface.lines())
    assert sorted(pinned - now) == [], "programs that use these would break"
    assert sorted(now - pinned) == [], "make these private, or promise them with `python -m tests.surface`"


def test_the_reference_has_every_flag_as_it_is():
    assert surface.REFERENCE.read_text() == surface.reference(), "run `python -m tests.surface`"


def test_the_reference_gives_each_command_its_own_default():
    assert "| fit: lstm<br>dagger, dqn: gru<br>ppo: none |" in surface.REFERENCE.read_text()


@pytest.mark.parametrize("module", surface.MODULES)
def test_the_manual_mentions_every_public_name(module):
    words = set(
        re.findall(r"\w+", " ".join(page.read_text() for page in surface.REFERENCE.parent.glob("*.md")))
    )
    assert set(import_module(module).__all__) <= words
