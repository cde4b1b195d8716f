import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import decisions, launches, meta, python
from torch._inductor.lowering import lowerings

import inductor_ext
from inductor_ext import _version, config, select, templates, testing


@pytest.mark.parametrize("version", ["2.10.0", "2.15.0a0+git1234", "3.0.0"])
def test_another_torch_gets_the_range(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(
        ImportError, match=f"supports torch 2.11 through 2.14, but torch {re.escape(version)} is"
    ):
        _version.check_torch()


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


def test_a_compile_worker_does_not_import_the_lowerings():
    script = """
import sys
from torch._inductor.compile_worker import utils
utils._IN_TOPLEVEL_PROCESS = False
from inductor_ext.templates import launch
print("torch._inductor.lowering" in sys.modules)
"""
    assert python("-c", script).strip() == "False"


@pytest.mark.parametrize(("package", "above"), [(templates, "select|lowering"), (select, "lowering")])
def test_imports_point_one_way(package, above):
    upwards = re.compile(rf"^\s*(from|import) .*\b({above})\b", re.M)
    assert [
        path.name for path in Path(package.__path__[0]).rglob("*.py") if upwards.search(path.read_text())
    ] == []
