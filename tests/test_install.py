"""What a user installs has the templates in it, and nothing at the top level but our package."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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
