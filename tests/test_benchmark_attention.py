"""The benchmark command's rows for attention, rehearsed at small sizes on the ops that a GPU runs."""

import dataclasses
import functools
import json

import pytest
import speedup
import torch
from harness import attention, benchmark, compare, measure, models, runner, suite
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, bf16, python
from torch._dynamo.backends.common import aot_autograd

from inductor_ext import config
from inductor_ext._compare import timing

TIMES = {"eager": 1, "default": 12, "cudnn": 10, "flash": 6, "efficient": 8, "ours": 2}


@pytest.fixture
def small(monkeypatch):
    for name, call in attention.CALLS.items():
        size = 128 if name == "windows" else 3, 4, 33, 16
        monkeypatch.setitem(
            attention.CALLS, name, dataclasses.replace(call, size=size, cached_heads=call.cached_heads and 2)
        )
    monkeypatch.setattr(attention, "_MOST_SCORES", 4000)
    monkeypatch.setattr(attention, "workload", functools.partial(attention.workload, device=DEVICE))
    with as_on_a_gpu():
        yield


@pytest.mark.parametrize("name", attention.CALLS)
def test_every_side_of_a_call_agrees_with_the_reference(small, name):
    work, call = attention.workload(name), attention.CALLS[name]
    sides = {side: work.call_of(fn) for side, fn in {"eager": work.fn, **work.rivals}.items()}
    with torch.no_grad():
        exact = measure.exact_result(work)
        errors = {
            side: measure.error(fn(*work.args), exact)
            for side, fn in sides.items()
            if work.can_run(fn, *work.args)
        }
    assert len(exact) == (4 if call.backward else 1)
    assert exact[0].isnan().any() == (name == "left_padded")
    narrow = call.dtype == bf16
    assert ("cudnn" in errors, "flash" in errors) == (narrow, narrow and call.mask is None)
    most = torch.finfo(bf16).eps / 2 if narrow else 2**-16
    assert all(0 < error < most for error in errors.values()), errors


def test_the_masks_hide_what_their_rows_say():
    def seen(name):
        call = attention.CALLS[name]
        return call.mask(dataclasses.replace(call, size=(3, *call.size[1:])), "cpu")[:, 0]

    assert [seen(name).sum(-1).unique().item() for name in ("decode_full", "decode_128")] == [1978, 128]
    for name, kept in (("left_padded", slice(950, None)), ("padded_backward", slice(512))):
        mask = seen(name)
        keys = mask[:, -1]
        assert torch.equal(mask, keys[:, None].expand_as(mask).tril())
        assert keys[:, kept].all() and keys.all(-1).tolist() == [True, False, False]


def test_a_rival_that_fails_otherwise_than_by_refusing_is_not_left_out():
    with pytest.raises(RuntimeError, match="must match the size"):
        attention.workload("vit", "meta").can_run(torch.add, torch.ones(2), torch.ones(3))


@pytest.fixture
def rehearsed(small, monkeypatch):
    """The whole command, with scripted clocks and without Inductor. Gives each graph's mode and attention."""
    graphs, compile_ = [], torch.compile

    def note(module, inputs):
        ops = [
            str(node.target).split(".")[1] for node in module.graph.nodes if "attention" in str(node.target)
        ]
        graphs.extend((config.mode, op.removeprefix("_scaled_dot_product_")) for op in ops)
        return module

    def compiled(fn, dynamic, options):
        return compile_(fn, dynamic=dynamic, fullgraph=True, backend=aot_autograd(fw_compiler=note))

    def one_by_one(tasks, *_):
        for label, task in tasks.items():
            torch._dynamo.reset()
            yield label, runner.Ending(task())

    monkeypatch.setattr(torch, "compile", compiled)
    monkeypatch.setattr(runner, "run", one_by_one)
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one GPU")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(compare, "_start_up", lambda caches: None)
    monkeypatch.setattr(timing, "peak_bytes", lambda *_: 5e6)
    monkeypatch.setattr(measure, "time_in_turns", lambda _, sides, n: {it: [TIMES[it]] * 2 for it in sides})
    return graphs


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_a_call_is_held_against_the_fastest_kernel_that_takes_it(rehearsed, tmp_path, capsys):
    file = tmp_path / "figures.json"
    speedup.main(["--attention", "vit", "padded_backward", "--no-max-autotune", "--json", str(file)])
    results = json.loads(file.read_text())["results"]
    assert [(it["speedup"], it["cannot_run"], it["accurate"]) for it in results] == [
        (3, [], True),
        (4, ["flash"], True),
    ]
    forward = [("off", "cudnn"), ("off", "cudnn"), ("off", "flash"), ("off", "efficient"), ("auto", "cudnn")]
    assert rehearsed == [(mode, f"{kernel}_attention") for mode, kernel in forward] + [
        (mode, f"{kernel}_attention{suffix}")
        for mode, kernel in forward
        for suffix in ("", "_backward")
        if kernel != "flash"
    ]
    printed = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "flash cannot run this" in printed
    assert "padded_backward 3x4x33x16 efficient 8.0 2.0 4.00x 6.00x 5.0 5.0" in printed


def test_one_option_gives_the_calls_the_models_and_the_jobs(monkeypatch):
    asked = []
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    monkeypatch.setattr(benchmark, "run", lambda workloads, _, jobs: asked.extend([*workloads, *jobs]))
    speedup.main(["--attention"])
    assert len(asked) == 22  # as many as the manual's command compiles at once
    assert {"attention vit", "llama_8_layers, batch 4, tokens 2048, bfloat16, training", "prefill"} < {*asked}


def test_each_model_exists():
    for library in ("torchvision", "timm", "transformers"):
        pytest.importorskip(library)
    assert len({models.known(run.name) for run, _ in suite.ATTENTION_MODELS.values()}) == 3


@pytest.mark.gpu
def test_a_call_is_timed(tmp_path):
    file = tmp_path / "figures.json"
    python(speedup.__file__, "--attention", "padded_backward", "--no-max-autotune", "--json", file)
    (result,) = json.loads(file.read_text())["results"]
    assert result["accurate"] and result["sides"]["efficient"]["gpu_us"] > 0
