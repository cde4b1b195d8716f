"""The manual's worked examples run, and its links lead somewhere."""

import re
import types
from pathlib import Path

import jinja2
import pytest
import torch
from helpers.support import INF, f32, matches_eager, quarters

from inductor_ext import _optimisations, _patches, _register
from inductor_ext.codegen import jinja
from inductor_ext.templates import matmul

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILES = dict(
    re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.M | re.S)
)


def module(path):
    made = types.ModuleType(Path(path).stem)
    made.__package__ = ".".join(["inductor_ext", *Path(path).parent.parts])
    exec(FILES[path], vars(made))
    return made


def test_the_worked_strategy(monkeypatch):
    template = jinja2.DictLoader({"matmul/outer.py.jinja": FILES["templates/matmul/outer.py.jinja"]})
    monkeypatch.setattr(jinja.JINJA, "loader", jinja2.ChoiceLoader([template, jinja.JINJA.loader]))
    monkeypatch.setattr(matmul, "STRATEGIES", (*matmul.STRATEGIES, module("templates/matmul/outer.py")))
    monkeypatch.setattr(_optimisations, "NAMES", (*_optimisations.NAMES, "outer"))
    (made,) = matches_eager(
        lambda bias, a, b: torch.addmm(bias, a, b).relu(),
        lambda: (quarters(70), quarters(37, 3), quarters(3, 70)),
        only="outer",
    )
    assert made.winner.startswith("outer") and "relu" in made.fused


def test_the_worked_epilogue_op(monkeypatch):
    ((op, lower),) = module("lowering/pointwise/bessel.py").LOWERINGS.items()
    for key in (op, op.overloadpacket):
        monkeypatch.setitem(table := _patches.LOWERINGS.stock, key, table.get(key, table[op]))
    monkeypatch.setattr(_optimisations, "NAMES", (*_optimisations.NAMES, "bessel"))
    monkeypatch.setitem(_optimisations.RULES, "bessel", "is computed inline")
    _register._put_lowering_first(op, lower)

    def fn(a, b, far):
        return torch.special.spherical_bessel_j0(a @ b + far)

    def arguments():
        a, b = quarters(20, 8, dtype=f32), quarters(8, 20, dtype=f32)
        return a, b, torch.zeros_like(b[0]).index_fill_(0, torch.tensor(3, device=b.device), INF)

    (made,) = matches_eager(fn, arguments)
    assert "special_spherical_bessel_j0" in made.fused


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"(?<![\w/])((?:\w+/)+\w+\.py(?:\.jinja)?)\b", page.read_text())
    folders = ROOT, ROOT / "inductor_ext", ROOT / "lowering", ROOT / "templates"
    assert [
        name
        for name in named
        if not {name, f"templates/{name}"} & FILES.keys() and not any((it / name).exists() for it in folders)
    ] == []
