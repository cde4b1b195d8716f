"""The manual's code runs, its links lead somewhere, and its headline follows from its tables."""

import dataclasses
import re
import statistics
import types
from pathlib import Path

import jinja2
import pytest
import torch
from helpers.support import DEVICE, INF, f32, forced, matches_eager, quarters
from torch import nn

import inductor_ext
from inductor_ext import _optimisations, _patches, _register, config
from inductor_ext.codegen import jinja
from inductor_ext.templates import matmul

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILES = dict(
    re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", (ROOT / "docs/contributing.md").read_text(), re.M | re.S)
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


def section(page, heading):
    return (ROOT / page).read_text().split(f"# {heading}\n")[1].split("\n#")[0]


def run(page, heading, **names):
    """Runs a section's code on the names that its text describes. Returns all names, and the decisions."""
    code = re.search(r"```python\n(.*?)```", section(page, heading), re.S)[1]
    with forced() as made:
        exec(code.replace('"cuda"', repr(DEVICE)), names)
    return types.SimpleNamespace(**names), made


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU()).to(DEVICE).half().requires_grad_(False)


def test_the_readme_and_the_search_for_an_optimisation_at_fault(capsys, monkeypatch):
    with config.patch(disable=()):
        _, (made,) = run("README.md", "inductor-ext", torch=torch, model=mlp(), x=quarters(8, 16))
        assert made.ours and "addmm" in capsys.readouterr().out
        report = type(inductor_ext.report())([made], [dataclasses.replace(made, optimisations=("upsample",))])
        monkeypatch.setattr(inductor_ext, "report", lambda: report)
        run("docs/troubleshooting.md", "The result differs", torch=torch, inductor_ext=inductor_ext)
        assert config.disable == (min(made.optimisations),)


def test_measuring_a_model(capsys):
    names = {"torch": torch, "inductor_ext": inductor_ext, "model": mlp(), "x": quarters(8, 16)}
    after, (made,) = run("docs/usage.md", "Measuring your own model", **names)
    assert made.ours and not after.result.differs and "distance from eager" in capsys.readouterr().out


def test_the_recipe_for_language_models():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=16)).to(DEVICE).eval()
    inputs = {"input_ids": torch.tensor([[5, 11, 10]], device=DEVICE)}
    model.generation_config.compile_config = transformers.CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True  # and not only CUDA
    inputs["stopping_criteria"] = [transformers.MaxLengthCriteria(6)]
    after, made = run("docs/recipes.md", "Language models", model=model, inputs=inputs)
    assert torch.equal(after.tokens, model.generate(**inputs, max_new_tokens=128))
    assert any(decision.ours for decision in made)


def test_the_recipe_for_diffusion():
    class Part(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).relu()

    class Pipeline:
        unet, decoder = (Part(8, 8, 1, device=DEVICE).half() for _ in range(2))
        vae, noise = types.SimpleNamespace(decoder=decoder), quarters(1, 8, 4, 4)

        @torch.no_grad()
        def __call__(self, prompt):
            return types.SimpleNamespace(images=self.vae.decoder(self.unet(self.noise)))

    wanted = Pipeline()("").images[0]
    after, made = run("docs/recipes.md", "Diffusion", pipe=Pipeline())
    torch.testing.assert_close(after.image, wanted, atol=2e-3, rtol=2e-3)
    assert made and all(decision.ours for decision in made)


def test_the_recipe_for_training():
    class Model(nn.Linear):
        def forward(self, x):
            return types.SimpleNamespace(loss=super().forward(x).float().square().mean())

    model, batch = Model(16, 16, device=DEVICE), {"x": quarters(8, 16, dtype=f32)}
    before = model(**batch).loss
    _, made = run("docs/recipes.md", "Training", model=model, batches=[batch] * 2)
    assert model(**batch).loss < before
    assert [decision.ours for decision in made] == [True, True]  # the layer, and its weight's gradient


def test_the_recipe_for_changing_sizes():
    model, others = mlp(), [quarters(rows, 16) for rows in (2, 100, 512)]
    after, (made,) = run(
        "docs/recipes.md", "Changing sizes", model=model, typical=quarters(32, 16), others=others
    )
    torch.testing.assert_close(after.results, [model(x) for x in others])
    assert made.ours


@pytest.mark.parametrize("heading", ["The suite", "The jobs", "Training"])
def test_the_headline_follows_from_the_benchmarks(heading):
    header, *rows = re.findall(r"^\| (.*) \|$", section("docs/benchmarks.md", heading), re.M)
    column = header.split(" | ").index("Speedup")
    speedups = [float(row.split(" | ")[column][:-1]) for row in rows]
    anchor = heading.lower().replace(" ", "-")
    (line,) = re.findall(rf"^\|.*benchmarks.md#{anchor}\).*", (ROOT / "README.md").read_text(), re.M)
    wanted = (f"{of(speedups):.2f}x" for of in (statistics.geometric_mean, statistics.median, min))
    assert re.findall(r"\d\.\d\dx", line) == list(wanted)
    assert f"{len(speedups)} " in line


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
