import pytest
from hypothesis import given
from hypothesis import strategies as st

from peat_lightning.support.names import slug
from peat_lightning.support.selection import select

LAYERS = ["conv1", "layer1.0.conv1", "layer1.0.bn1", "layer10.0.conv1", "head.fc", "odd[0]", "x.odd[1]"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("conv1", ["conv1"]),
        ("bn1", ["layer1.0.bn1"]),
        ("0.conv1", ["layer1.0.conv1", "layer10.0.conv1"]),
        ("layer1", ["layer1.0.conv1", "layer1.0.bn1"]),
        ("layer*.conv1", ["layer1.0.conv1", "layer10.0.conv1"]),
        ("f?", ["head.fc"]),
        ("odd[0]", ["odd[0]"]),
        ("odd[1]", ["x.odd[1]"]),
    ],
)
def test_patterns(pattern, expected):
    assert select([pattern], LAYERS) == expected


@given(st.text(), st.text())
def test_slugs_are_safe_and_distinct(first, second):
    assert (slug(first) == slug(second)) == (first == second)
    assert slug(first).isascii()
    assert not set(slug(first)) & set("/\\<> ")
    assert ".." not in slug(first)
