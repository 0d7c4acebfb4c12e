from pathlib import Path

from tests.released.surface import surface

RECORDED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_has_gone_or_changed():
    assert sorted(RECORDED - surface()) == []


def test_nothing_has_become_public_unnoticed():
    assert sorted(surface() - RECORDED) == [], "surface.py says how to record it"
