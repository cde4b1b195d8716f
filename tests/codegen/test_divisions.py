"""Inductor's own kernels divide in 32 bits, and once for all of a thread's channels."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.dynamic import exact_at_each_size
from helpers.support import meta
from helpers.support import quarters as q
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering

from inductor_ext import config, testing

TWO_STEPS = r"xindex // (\d+) // \(tl\.cast\(ks\d+, tl\.int32\) // \1\)"


def stem(x, w):
    pooled = F.max_pool2d(F.conv2d(x, w, padding=1), 3, 2, 1)
    return F.conv2d(pooled, w.transpose(0, 1), padding=1)


def code(channels):
    x = meta(8, 64, 56, 60)
    torch._dynamo.mark_dynamic(x, [2, 3])
    with torch.no_grad():
        return testing.generated_code(stem, x, meta(channels, 64, 3, 3))


def test_the_channels_are_divided_out_first():
    assert set(re.findall(TWO_STEPS, code(96))) == {"32"}


def test_it_goes_with_the_layouts_switch():
    with config.patch(disable=["channels_last"]), inductor_config.patch(force_layout_optimization=True):
        assert not re.search(TWO_STEPS, code(96))


@inductor_config.patch(force_layout_optimization=True)
@torch.no_grad()
def test_results_are_the_same_at_each_size(monkeypatch):
    modules = []
    monkeypatch.setattr(GraphLowering, "save_output_code", modules.append)
    exact_at_each_size(
        stem,
        lambda images, *sides: (channels_last(q(images, 8, *sides)), channels_last(q(24, 8, 3, 3))),
        [(2, 9, 11), (3, 5, 7), (2, 21, 15)],
    )
    assert re.search(TWO_STEPS, modules[0])


def all_pairs(x):
    return x[:, None] + x


@pytest.mark.parametrize(("rows", "narrowed"), [(300, True), (70_000, False)])
def test_an_index_of_32_bits_is_divided_in_32_bits(rows, narrowed):
    x = meta(rows, 3)
    torch._dynamo.mark_dynamic(x, 0)
    divisions = re.findall(r"x\d+ = .*xindex.*ks\d.*", testing.generated_code(all_pairs, x))
    assert divisions and all(("tl.int32" in line) == narrowed for line in divisions)


@pytest.mark.filterwarnings("error:inductor_ext")
@inductor_config.patch(
    combo_kernels=True, combo_kernel_foreach_dynamic_shapes=True, benchmark_combo_kernel=False
)
def test_kernels_that_inductor_has_combined_are_left_alone():
    x, y = meta(300, 3), meta(200, 5)
    for it in (x, y):
        torch._dynamo.mark_dynamic(it, 0)
    code = testing.generated_code(lambda x, y: (all_pairs(x), all_pairs(y)), x, y)
    assert "num_xblocks_1" in code and "tl.cast(ks" not in code
