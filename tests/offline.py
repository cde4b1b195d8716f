"""Builds generated kernels for a GPU that is not there, with Inductor's own options.

A process that runs Triton's interpreter cannot also run its compiler, so this file runs as a script. It
replaces the sources in a JSON file with their figures.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock


def build_choices(arch, fn, *args, most=None):
    """The figures of every kernel that would race for `fn`, by name."""
    from inductor_ext import testing
    from inductor_ext.select import case, trial

    sources, rank = {}, case.rank

    def keep_sources(site):
        choices, refusals = rank(site)
        sources.update({choice.name: trial.ours(choice).kernels[-1].source for choice in choices[:most]})
        return choices, refusals

    with mock.patch.object(case, "rank", keep_sources):
        testing.generated_code(fn, *args, arch=arch)
    return dict(zip(sources, build_all(arch, list(sources.values())), strict=True))


def build_all(arch, sources):
    """The figures of each source, or its error."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    processes = min(os.cpu_count(), 1 + len(sources) // 4)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{i}.json") for i in range(processes)]
        for i, file in enumerate(files):
            file.write_text(json.dumps(sources[i::processes]))
        workers = [
            subprocess.Popen([sys.executable, __file__, arch, file], env=environment) for file in files
        ]
        assert [worker.wait() for worker in workers] == [0] * processes
        shares = [json.loads(file.read_text()) for file in files]
    return [shares[i % processes][i // processes] for i in range(len(sources))]


def build(arch, source):
    import triton
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import compile_tasks, triton_helpers

    from inductor_ext.testing._fake_gpu import fake_gpu

    compile_tasks._set_triton_ptxas_path()  # torch may bring an assembler of its own
    with (
        fake_gpu(arch),
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        config.patch(use_static_triton_launcher=False),
    ):
        tuner = getattr(PyCodeCache.load(source), re.search(r"^def (\w+)", source, re.M)[1])
        binary = tuner._precompile_config(tuner.configs[0]).kernel
    ptx = binary.asm["ptx"]
    target = re.search(r"^\.target (\w+)", ptx, re.M)[1]
    assembler = (
        triton.knobs.nvidia.ptxas_blackwell if target.startswith("sm_1") else triton.knobs.nvidia.ptxas
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [assembler.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "shared": binary.metadata.shared,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]),
        "warnings": re.findall(r"Potential Performance Loss.*", log),
        "ptx": ptx,
        "ttgir": binary.asm["ttgir"],
    }


def build_or_explain(arch, source):
    try:
        return build(arch, source)
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    arch, file = sys.argv[1], Path(sys.argv[2])
    file.write_text(json.dumps([build_or_explain(arch, source) for source in json.loads(file.read_text())]))
