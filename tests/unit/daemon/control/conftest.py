"""Scenes that tests in several folders start from."""

import pytest

from tests.unit.daemon.control.scene import LEFT, RIGHT, Scene


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def swap(scene):
    """Two jobs have been asked to save."""
    scene.add("1", LEFT)
    scene.add("2", RIGHT)
    assert scene.tick(("1", RIGHT), ("2", LEFT)) == ["save 1", "save 2"]
    return scene
