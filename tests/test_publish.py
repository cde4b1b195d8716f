"""From `speedup.py --published` to the manual's tables, with scripted times."""

import json
import re
import shutil
from pathlib import Path

import publish
import pytest
import speedup
import torch
from harness import benchmark, chart, compare, jobs, published, runner
from harness.measure import Figures

from inductor_ext import config

ROOT = Path(__file__).parent.parent
PAGES = "README.md", "docs/benchmarks.md", "docs/headline.json"
KINDS = {
    "ours": {"calls": 3, "us": 750, "limit_us": 600},
    "unfused": {"calls": 1, "us": 250, "limit_us": 100},
}


def result(name, options, can_freeze, ours, kinds):
    times = {"eager": 9000, "default": 6000, "freezing": 4000, "max-autotune": 5000, "ours": ours}
    sides = compare._sides(options, can_freeze)
    figures = {side: Figures(0.1, 1, 80 if side == "ours" else 100) for side in sides}
    both = {side: (times[side], times[side] + 2000) for side in sides}
    return compare._result(name, figures, both, 1) | {"flops": 0, "bytes": 0, "kinds": kinds, "kernels": {}}


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """Runs the benchmark command, and gives its file."""

    def workload(make, caches, options):
        run, (train,) = make.func.__self__, make.args
        return result(f"{run.name} {run.dtype}", options, not train, 5000 if train else 2000, KINDS)

    def job(name, caches, options):
        return result(name, options, name not in jobs.NOT_FREEZABLE, 1000 if name == "vae" else 4000, {})

    monkeypatch.setattr(compare, "workload", workload)
    monkeypatch.setattr(compare, "job", job)
    monkeypatch.setattr(
        runner, "run", lambda left, *_: ((k, runner.Ending(task())) for k, task in left.items())
    )
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one GPU")
    file = tmp_path / "figures.json"
    with config.patch(mode="auto", effort="quick", disable=(), budget=None):
        speedup.main(["--published", "--no-max-autotune", "--json", str(file), "--commit", "abc"])
    return file


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    (tmp_path / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.setattr(chart, "draw", lambda run, file: file.write_text(json.dumps(run)))
    return tmp_path


def pages(root):
    return [(root / page).read_text() for page in PAGES]


def test_a_run_becomes_the_tables(measured, checkout):
    publish.main([str(measured)])
    readme, benchmarks, stored = after = pages(checkout)
    for row in (
        "#the-suite) | default mode, freezing | **2.00x** | 2.00x | 2.00x |",
        # The 19th root of 4 x 1.5 x 1.5.
        "#the-jobs) | default mode, freezing | **1.12x** | 1.00x | 1.00x |",
        "5 models](docs/benchmarks.md#training) | default mode | **1.20x** | 1.20x | 1.20x |",
    ):
        assert row in readme
    for row in (
        "| `resnet18` tf32 | 6.00 | 4.00 (freezing) | 2.00 | 2.00x | 1.50x | 0.80 "
        "| 75 (80) | - | - | 25 (40) |",
        "| `vae` | 6.00 | 4.00 (freezing) | 1.00 | 4.00x | 2.00x | 0.80 |",
        "| `lora` | 6.00 | 6.00 (default) | 4.00 | 1.50x | 1.33x | 0.80 |",
    ):
        assert f"\n{row}\n" in benchmarks
    assert benchmarks.count("| one GPU, commit abc |") == 3
    assert "decisions" not in stored
    assert len(json.loads((checkout / "docs/headline.svg").read_text())["results"]) == 7

    for old, new in zip(pages(ROOT)[:2], after, strict=False):
        assert [it for it in old.splitlines() if it[:1] != "|"] == [
            it for it in new.splitlines() if it[:1] != "|"
        ]
    publish.main([str(checkout / "docs/headline.json")])
    assert pages(checkout) == after


def crashed(run):
    run["failures"][run["results"].pop()["task"]] = "its process ended with status 7"


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda run: run.update(commit="abc-dirty"), "not run on a clean commit"),
        (lambda run: run.update(commit=None), "not run on a clean commit"),
        (lambda run: run.update(budget=600), "not run with the default settings"),
        (lambda run: run["results"].pop(0), "resnet50, batch 64, tokens 512, bfloat16: it was not run"),
        (crashed, "job dlrm_float32: its process ended with status 7"),
        (lambda run: run["results"][-1].update(accurate=False), "job dlrm_float32: our error is too large"),
        (lambda run: run["results"][0]["sides"].pop("freezing"), "stock was not timed with freezing"),
        (lambda run: run["results"][0]["sides"].update({"max-autotune": {}}), "not timed with max-autotune"),
    ],
)
def test_a_run_that_could_flatter_us_changes_no_page(measured, checkout, spoil, fault):
    spoil(run := json.loads(measured.read_text()))
    measured.write_text(json.dumps(run))
    with pytest.raises(SystemExit, match=fault):
        publish.main([str(measured)])
    assert pages(checkout) == pages(ROOT)


def test_the_table_of_another_section_is_not_overwritten(measured):
    with pytest.raises(ValueError, match='"The suite" has no table'):
        published.benchmarks("## The suite\n\n## The jobs\n\n| a |\n", json.loads(measured.read_text()))


def test_the_manual_has_the_tables_of_the_stored_run():
    readme, benchmarks, stored = pages(ROOT)
    run = json.loads(stored)
    assert not list(published.faults(run))
    assert (published.readme(readme, run), published.benchmarks(benchmarks, run)) == (readme, benchmarks)


def test_the_manual_has_the_chart_of_the_stored_run():
    results = published.charted(json.loads(pages(ROOT)[2]))["results"]
    speeds = [
        f"{sides['default']['gpu_us'] / sides[side]['gpu_us']:.2f}x"
        for side in ("eager", "default", "freezing", "ours")
        for sides in (result["sides"] for result in results)
    ]
    assert re.findall(r">(\d+\.\d\dx)<", (ROOT / "docs/headline.svg").read_text()) == speeds
