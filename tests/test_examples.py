import json
from pathlib import Path

import language_model
import op_speedup
import pytest
import speedup
import torch
import torch.nn.functional as F
import train_digits
from harness import breakdown, measure, models, ops, suite, tables
from helpers.support import INF, NAN, python

from inductor_ext._compare import limits
from inductor_ext._compare.contents import tensors

EXAMPLES = Path(speedup.__file__).parent


@pytest.mark.interpreter
@pytest.mark.slow
def test_the_demo_without_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    printed = python(EXAMPLES / "demo.py")
    assert "def triton_tem_fused" in printed
    assert "+hardshrink" in printed
    assert "No speed was measured" in printed and "Our results agree with eager's" in printed


@pytest.mark.gpu
def test_the_quickstart():
    assert "16384x3072x768 bfloat16" in python(EXAMPLES / "quickstart.py")


@pytest.mark.gpu
def test_an_op_is_timed_and_written_as_json(tmp_path):
    spec, file = "linear+gelu:512x256x128", tmp_path / "figures.json"
    assert "TFLOP/s" in python(EXAMPLES / "op_speedup.py", spec, "--no-max-autotune", "--json", file)
    (result,) = json.loads(file.read_text())["results"]
    assert list(result["sides"]) == ["eager", "default", "ours"]
    assert result["accurate"]
    assert len(result["decisions"]) == 1


@pytest.mark.parametrize(
    ("spec", "shape", "flops"),
    [
        ("linear+gelu:2x3x4", (2, 3), 48),
        ("bmm:5x2x3x4:float32", (5, 2, 3), 240),
        ("digamma:7", (7,), 0),
        ("chosen:4x2x3x5x6", (6, 5, 1), 360),
        ("conv+bn+add+relu:2x4x9x9,6x2x3x3,2", (2, 6, 5, 5), 10800),
        ("conv+pool+norm+to3+add:1x4x9x9,8x4x1x1", (1, 3, 5, 5), 2 * (2592 + 600)),
        ("normed+gelu:2x3x4", (2, 4), 96),
        ("pool:1x2x5x6", (1, 2, 3, 3), 0),
        ("wgrad:2x4x9x9,6x2x3x3,2", (6, 2, 3, 3), 10800),
        ("plainconv+scale:1x3x8,5x3x4,4", (1, 5, 2), 240),
    ],
)
def test_an_op_by_name(spec, shape, flops):
    work = ops.workload(spec, device="cpu")
    assert (work.fn(*work.args).shape, work.flops) == (shape, flops)


@pytest.mark.parametrize(
    ("script", "argument", "message"),
    [
        (op_speedup, "mm:4x4", "is neither an op nor a suite: mm takes 3 sizes"),
        (op_speedup, "mm+swish:4x4x4", "the epilogue of mm must be made of gelu,"),
        (op_speedup, "chosen:2x3x1x4x4", "chooses more experts than there are"),
        (op_speedup, "conv:1x4x8x8", "needs an input and a weight"),
        (op_speedup, "conv:1x4x8x8,4x3x3x3", "do not fall into groups"),
        (speedup, "keras:resnet", "the library must be one of torchvision, timm, transformers"),
        (speedup, "torchvision:no_such_net", "no model is named 'no_such_net' in torchvision"),
    ],
)
def test_a_bad_name_gets_a_message(script, argument, message, capsys):
    with pytest.raises(SystemExit):
        script.main([argument])
    assert message in capsys.readouterr().err


@pytest.mark.interpreter
def test_without_a_gpu_nothing_is_measured():
    with pytest.raises(SystemExit, match="No CUDA GPU was found"):
        op_speedup.main([])


@pytest.mark.parametrize(
    ("library", "name"), [("torchvision", "vit_b_32"), ("timm", "test_vit"), ("transformers", "albert")]
)
def test_a_model_by_name_has_a_result_that_shows_errors(library, name):
    pytest.importorskip(library)
    work = models.workload(f"{library}:{name}", batch=1, tokens=4, dtype=torch.float32, device="cpu")
    assert tensors(work.fn(*work.args))[0].std() > 1e-3


@torch.no_grad()
def test_under_autocast_the_weights_stay_float32_and_the_reference_is_exact():
    work = models.Run("blocks:mlp", batch=1, autocast=True).workload(device="cpu")
    assert {it.dtype for it in (*work.fn.parameters(), *work.args)} == {torch.float32}
    assert 1e-4 < measure.error(work.fn(*work.args), measure.exact_result(work)) < 1e-1


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_need_gradients_as_in_a_users_model_unless_frozen(frozen):
    work = models.Run("blocks:mlp", batch=1, frozen=frozen).workload(device="cpu")
    assert {parameter.requires_grad for parameter in work.fn.parameters()} == {not frozen}


def test_the_error_sees_a_nan_but_is_not_drowned_by_a_pole():
    exact = torch.tensor([1.0, 1.0, 1.0, 1.0, NAN, INF])
    assert measure.error(exact, exact) == 0
    assert measure.error(torch.tensor([NAN, 1e30, 1.0, 1.0, NAN, INF]), exact) == 0.5


def test_a_wrong_result_gets_no_speedup():
    side = {"gpu_us": 2.0, "wall_us": 3.0, "compile_seconds": 1.0, "error": 0.5, "peak_bytes": 7e6}
    result = {"name": "x", "flops": 4e6, "bytes": 0, "sides": {"ours": side}, "accurate": False}
    assert tables.table(result).splitlines()[2:] == [
        "  ours               2.0       3.0        1.0   5.0e-01       7.0       2.0",
        "  our error is too large, so its time does not count",
    ]


def test_a_language_model_is_judged_only_where_eager_is_sure():
    tokens, exact = torch.tensor([[0, 0, 0]]), torch.tensor([[[9.0, 0], [9, 0], [1, 1.01]]])
    eager = exact + torch.tensor([0, 0.02])

    def judged(position, change):
        ours = eager.clone()
        ours[0, position, 0] += change
        found = language_model.Agreement.of(ours, eager, exact, tokens)
        return found.top.clear, found.top.differing, found.holds

    eager[0, 2, 0] += 0.02
    assert judged(2, 1) == (2, 0, True)
    assert judged(0, -10) == (2, 1, False)
    assert judged(0, -6) == (2, 0, False)  # by its perplexity


def test_a_loss_is_held_against_the_spread_between_seeds():
    stock = torch.tensor([[2.0, 1.0], [3.0, 1.25]])
    assert train_digits.straying(stock + torch.tensor([[0.0, -0.5], [0.5, 0.0]]), stock).tolist() == [0.5, 2]


@pytest.mark.parametrize("name", train_digits.MODELS)
def test_a_model_for_digits_gives_a_loss_for_each(name):
    loss = train_digits.MODELS[name]()(torch.rand(3, 1, 8, 8), torch.tensor([0, 4, 9]))
    assert loss.shape == (3,) and (loss > 0).all()


def test_a_tie_for_the_top_token_is_counted_apart():
    eager, tokens = torch.tensor([[[0.0, 1], [0, 1]]]), torch.tensor([[0, 0]])
    found = language_model.Agreement.of(torch.tensor([[[1.0, 1], [1, 0]]]), eager, eager, tokens)
    assert (found.top.clear, found.top.differing, found.top.tied) == (2, 1, 1)


def test_each_model_of_the_suite_exists():
    for library in ("torchvision", "timm", "transformers"):
        pytest.importorskip(library)
    names = [run.name for family in suite.FAMILIES.values() for run in family]
    assert len(set(map(models.known, names))) == 34


def test_the_summary_has_the_mean_and_the_worst_only_of_accurate_results():
    results = [{"name": name, "speedup": x, "accurate": True} for name, x in (("a", 4.0), ("b", 1.0))]
    assert tables.summary(results) == "The geometric mean is 2.00x, and the worst 1.00x: b."
    assert "no mean" in tables.summary([*results, {"accurate": False}])


def test_time_is_split_by_kind():
    calls = [limits.Call("", kind, 0, 0, "", us, 1) for kind, us in (("ours", 2), ("vendor", 2), ("ours", 4))]
    assert breakdown.table(breakdown.by_kind(calls)) == [
        "  ours          75% of our time, in 2 calls, at 33% of their limit",
        "  vendor        25% of our time, in 1 calls, at 50% of their limit",
    ]


def test_the_chart_is_drawn_from_the_stored_figures(tmp_path):
    pytest.importorskip("matplotlib")
    figures = EXAMPLES.parent / "docs/headline.json"
    speedup.main(["--json", str(figures), "--chart", str(tmp_path / "chart.svg")])
    for result in json.loads(figures.read_text())["results"]:
        assert f"{result['speedup_over_default']:.2f}x" in (tmp_path / "chart.svg").read_text()


def test_a_chart_needs_figures(capsys):
    with pytest.raises(SystemExit):
        speedup.main(["--chart", "chart.svg"])
    assert "--chart needs --json" in capsys.readouterr().err


def test_the_three_bare_products_of_a_head_give_its_gradients():
    work = ops.workload("head:6x10x8:float32", device="cpu")
    x, labels, weight = (it.clone().requires_grad_(it.is_floating_point()) for it in work.args)
    wanted = torch.autograd.grad(F.cross_entropy(F.linear(x, weight), labels), (x, weight))
    with torch.no_grad():
        for form in (work.fn, work.rivals["products"]):
            torch.testing.assert_close(work.call_of(form)(*work.args), wanted)
        torch.testing.assert_close([it.float() for it in measure.exact_result(work)], wanted)
