import ast
import importlib
import re

import pytest
import torch
import torch.nn.functional as F
from helpers.support import decisions, launches, meta, python
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import lowerings
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import inductor_ext
from inductor_ext import _version, config, testing
from inductor_ext.testing._fake_gpu import fake_gpu


def pretend(monkeypatch, torch_version="2.16.0", triton_version="3.9.0", hip=None):
    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(_version, "_triton_version", lambda: triton_version)


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        ({"torch_version": "2.10.0"}, r"torch 2.11 through 2.16, but torch 2.10.0 .* 'torch==2.16.\*'"),
        ({"torch_version": "2.17.0a0+git1234"}, "but torch 2.17.0a0"),
        (
            {"torch_version": "2.13.0+cpu", "triton_version": None},
            "Triton is not installed.* 'triton~=3.7.0'",
        ),
        ({"triton_version": "3.10.0"}, "Triton 3.6 through 3.9, but Triton 3.10.0 .* 'triton~=3.9.0'"),
        ({"hip": "7.1"}, "ROCm"),
    ],
)
def test_where_we_cannot_work_the_cause_and_the_cure_are_named(installed, words, monkeypatch):
    pretend(monkeypatch, **installed)
    assert re.search(words, _version.why_unsupported())


@pytest.mark.parametrize("version", ["2.11.0a0+eb65b36914.nv26.02", "2.16.1+cu132"])
def test_a_build_from_source_counts_as_its_release(version, monkeypatch):
    pretend(monkeypatch, version, "3.6.0+git9844da95")
    assert _version.why_unsupported() is None


UNSUPPORTED = """
import runpy, sys, warnings, torch
from torch._inductor import compile_fx, lowering
{}
before = dict(lowering.lowerings), dict(vars(compile_fx))
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import inductor_ext
    from inductor_ext import config, testing
print([str(warning.message) for warning in caught if "inductor_ext" in str(warning.message)])
assert before == (lowering.lowerings, vars(compile_fx))
with config.patch(mode="force"):
    assert not inductor_ext.report()
try:
    testing.generated_code(torch.relu, torch.ones(4))
except RuntimeError as error:
    print(error)
try:
    runpy.run_module("inductor_ext", run_name="__main__")
except SystemExit as end:
    print("exit", end.code)
"""


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("torch.__version__ = '2.17.0'", "but torch 2.17.0 is installed"),
        ("sys.modules['triton'] = None", "Triton is not installed"),
        ("del compile_fx._compile_fx_main", "does not fit this build"),
    ],
)
@pytest.mark.slow
def test_where_we_cannot_work_the_import_warns_once_and_changes_nothing(setting, words):
    warned, error, *_, said, end = python("-c", UNSUPPORTED.format(setting)).splitlines()
    assert words in said
    assert (ast.literal_eval(warned), error, end) == ([said], said, "exit 1")


def test_nothing_but_an_inductor_compile_sees_us():
    def fn(x):
        return F.hardshrink(F.interpolate(x, scale_factor=4, mode="bilinear"))

    def traced(mode):
        with fake_gpu("sm_90"), config.patch(mode=mode), FakeTensorMode(), enable_python_dispatcher():
            x = torch.empty(16, 256, 32, 32, device="cuda", dtype=torch.float16)
            return [make_fx(fn, table)(x).code for table in (None, select_decomp_table())]

    assert traced("auto") == traced("off")


def test_importing_twice_registers_once():
    before = lowerings[torch.ops.aten.mm.default]
    importlib.reload(inductor_ext)
    assert lowerings[torch.ops.aten.mm.default] is before


CPU_GRAPH = """
import re, sys, torch, torch.nn.functional as F
from torch._inductor.graph import GraphLowering
if sys.argv[1:]:
    import inductor_ext
assert not torch.cuda.is_initialized()
def show(graph):
    sys.exit(print(re.sub(r"# kernel path.*", "", graph.codegen()[0].value)))
GraphLowering.compile_to_module = show
fn = lambda a, b: F.hardshrink(F.gelu(a @ b), 0.3).digamma().sigmoid() + torch.linspace(0, 1, 40)
torch.compile(fn)(torch.ones(40, 40).bfloat16().requires_grad_(), torch.ones(40, 40).bfloat16())
"""


@pytest.mark.slow
def test_the_import_leaves_cuda_and_cpu_graphs_alone(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor compiles C++ to find out
    stock = python("-c", CPU_GRAPH)
    assert "extern_kernels.mm" in stock
    assert python("-c", CPU_GRAPH, "with the import") == stock


def test_off_gives_stock_code():
    def fn(a, b):
        return F.gelu(a @ b).digamma()

    with config.patch(mode="off"), decisions() as made:
        code = testing.generated_code(fn, meta(4096, 512), meta(512, 4096))
    assert launches(code) == ["mm", "pointwise", "digamma"]
    assert "libdevice.erf" in code
    assert made == []


@pytest.mark.slow
def test_a_compile_worker_does_not_import_the_lowerings():
    script = """
import sys
from torch._inductor.compile_worker import utils
utils._IN_TOPLEVEL_PROCESS = False
from inductor_ext.templates import launch
print("torch._inductor.lowering" in sys.modules)
"""
    assert python("-c", script).strip() == "False"


STARTS_THE_WORKERS = """
import torch, inductor_ext
from torch._inductor import async_compile
async_compile.maybe_warm_pool = lambda: print("workers", end=" ")
for mode, in_use in (("auto", False), ("off", True), ("auto", True)):
    inductor_ext.config.mode, torch.cuda.is_initialized = mode, lambda: in_use
    torch._dynamo.callback_handler.run_start_callbacks(None)
    print(mode, end=" ")

import faulthandler
faulthandler.dump_traceback_later(300, exit=True)
torch.cuda.is_initialized, w = lambda: False, torch.ones(1, requires_grad=True)
torch.compile(lambda: (2 * w).sum().backward(), backend="aot_eager")()
print(w.grad.item())
"""


@pytest.mark.slow
def test_the_workers_start_with_dynamo_if_a_gpu_is_in_use_and_a_compiled_backward_call_does_not_hang():
    assert python("-c", STARTS_THE_WORKERS) == "auto off workers auto 2.0\n"
