"""Narrow MLPs in one kernel."""

import pytest
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.support import matches_eager, merged
from helpers.support import quarters as q
from torch._inductor import config


@pytest.fixture(autouse=True)
def dense_layouts():
    """On a GPU, stock would pad the strides of these odd sizes, and copy the hidden layer out of them."""
    with config.patch(comprehensive_padding=False):
        yield


@pytest.mark.parametrize(("width", "hidden"), [(32, 128), (96, 200), (40, 72)])
def test_mlp(width, hidden):
    args = q(2, 35, width), q(hidden, width), q(hidden), q(width, hidden), q(width)
    assert merged("back_to_back", parts.mlp, *args)[-1].fused == ("gelu", "add")


def test_with_a_norm():
    merged("norm, back_to_back", parts.mlp_then_norm, q(2, 35, 48), q(96, 48), q(96), q(48, 96), q(48))


def test_what_the_activation_makes_of_padding_does_not_count():
    def fn(x, up, down):
        return F.linear(1 / (F.linear(x, up).abs() + x[:, :1].abs()), down)

    merged("back_to_back", fn, q(35, 32).abs() + 1, q(72, 32), q(32, 72))


def test_with_no_activation():
    merged("back_to_back", lambda x, up, down: x @ up @ down, q(35, 32), q(32, 64), q(64, 24))


@pytest.mark.parametrize(
    "fn",
    [lambda h, down: (h, h @ down), lambda h, down: h.T @ down, lambda h, down: h @ down + h[:, :32]],
    ids=["hidden layer kept", "transposed", "read again"],
)
def test_lookalikes_are_not_merged(fn):
    made = matches_eager(
        lambda x, up, down: fn((x @ up).relu(), down), lambda: (q(64, 32), q(32, 64), q(64, 32))
    )
    assert not [decision for decision in made if "back_to_back" in decision.winner]
