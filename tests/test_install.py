"""What a user installs has the templates in it, and nothing at the top level but our package."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from setuptools.config.pyprojecttoml import read_configuration

from inductor_ext import _version

ROOT = Path(__file__).parent.parent
RUN = """
import runpy, sys, torch
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import inductor_ext
print(inductor_ext.templates.__file__)
if torch.cuda.is_available():
    runpy.run_path(sys.argv[1])
else:
    x = torch.empty(16384, 768, device="meta", dtype=torch.bfloat16)
    inductor_ext.testing.generated_code(lambda x: (x @ x[:768]).relu(), x)
    print(inductor_ext.report())
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_from_another_directory(way, tmp_path, monkeypatch):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    pip, offline = (
        [sys.executable, "-m", "pip", "--quiet"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    clone, site, elsewhere = (tmp_path / name for name in ("clone", "site", "elsewhere"))
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), files):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    if way == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
        (source,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=clone)
        source = f"git+file://{clone}"
    run(*pip, "install", *offline, "--target", site, source)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["inductor_ext"]
    for name in files:
        folder = name.split("/")[0]
        if folder in ("inductor_ext", "templates", "lowering") and (ROOT / name).exists():
            assert (site / ("" if folder == "inductor_ext" else "inductor_ext") / name).exists()
    elsewhere.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    printed = run(sys.executable, "-c", RUN, ROOT / "examples/quickstart.py", cwd=elsewhere)
    assert printed.startswith(str(site))
    assert "ops run our kernels" in printed
    assert torch.cuda.is_available() or "pingpong" in printed


@pytest.mark.slow
def test_python_that_is_started_in_a_clone_uses_the_clone(tmp_path):
    for folder in ("inductor_ext", "templates", "lowering"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    program = "from inductor_ext import _startup, lowering, templates\n"
    program += "print(_startup.why_off, lowering.__path__[0], templates.__path__[0], sep='\\n')"
    printed = run(sys.executable, "-c", program, cwd=tmp_path).splitlines()
    assert printed == ["None", str(tmp_path / "lowering"), str(tmp_path / "templates")]


def test_installing_never_replaces_torch_or_triton():
    project = read_configuration(ROOT / "pyproject.toml", expand=False)["project"]
    assert [need for need in project["dependencies"] if need.startswith(("torch", "triton"))] == ["torch"]
    assert project["optional-dependencies"]["triton"] == ["triton"]


@pytest.mark.parametrize(("triton", "added"), [(None, ["triton~=3.7.0"]), ("3.6.0", [])])
def test_make_keeps_torch_and_adds_only_a_missing_triton(triton, added, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(_version, "_triton_version", lambda: triton)
    assert _version.requirements() == [f"torch=={importlib.metadata.version('torch')}", *added]


def test_ci_and_make_versions_cover_every_supported_release():
    found = {
        ".ci/run": r"^oldest=(.*)",
        "Makefile": r"^BETWEEN \?= (.*)",
        "requirements-ci.txt": r"^torch==(.*)",
    }
    listed = " ".join(re.search(line, (ROOT / name).read_text(), re.M)[1] for name, line in found.items())
    assert list(map(_version.release, listed.split())) == list(_version.TRITON_OF)
