"""The scenarios of `test_dry_run.py`, which need a process without Triton's interpreter.

`python dry_run.py SCENARIO... ARTIFACTS` prints what it saw as JSON.
"""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from compatibility import programs
from stubbed_driver import compile_for_the_gpu, stubbed
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, DebugAutotuner
from torch._inductor.triton_bundler import TritonBundler

import inductor_ext
from inductor_ext import config
from inductor_ext._compare import limits
from inductor_ext.autotune.benchmark import inputs
from inductor_ext.lowering.layout import upsample
from inductor_ext.templates import _ptx
from inductor_ext.templates.parts import groups

# One that builds descriptors in scratch memory, and one that is launched early.
PINGPONG, SKINNY = "pingpong 128x128x64 2 unrolled", "skinny 16x16x"


def block(x, w, bias):
    return F.gelu(F.linear(x.sin(), w, bias)).cumsum(0), F.linear(x[:4].cos(), w).relu().softmax(-1)


def product(x, w, bias):
    return F.linear(x, w, bias).relu()


def compiled(fn, only, effort="none", **options):
    args = [torch.zeros(size, dtype=torch.bfloat16) for size in ((256, 256), (256, 256), (256,))]
    with config.patch(mode="force", effort=effort, _only=only):
        return compile_for_the_gpu(fn, *args, **options)


def launches(driver, call):
    """Those of our kernels in one call."""
    driver.launches.clear()
    call()
    return [
        {
            "launcher": launch.launcher,
            "programs": math.prod(launch.grid),
            "scratch": 0 if launch.scratch is None else launch.scratch.numel(),
        }
        for launch in driver.launches
        if launch.ours
    ]


def from_two_threads(driver, call):
    with ThreadPoolExecutor(1) as other:
        return [launches(driver, call), launches(driver, call), other.submit(launches, driver, call).result()]


def tuning(driver, artifacts):
    built, bundled, collect = set(), set(), TritonBundler.collect

    def counted():
        built.update(entry.kernel_hash for entry in TritonBundler._entries)
        bundle, metadata = collect()
        bundled.update(kernel.kernel_hash for kernel in bundle.kernel_artifacts)
        return bundle, metadata

    with mock.patch.object(TritonBundler, "collect", counted):
        call = compiled(block, f"{PINGPONG}|{SKINNY}", "quick")
    artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
    return {
        "workers": AsyncCompile.use_process_pool(),
        "report": json.loads(inductor_ext.report().to_json())["decisions"],
        "built": sorted(built),
        "bundled": sorted(bundled),
        "calls": from_two_threads(driver, call),
    }


def load(driver, artifacts):
    torch.compiler.load_cache_artifacts(artifacts.read_bytes())
    call = compiled(block, f"{PINGPONG}|{SKINNY}", "quick")
    return {
        "hits": counters["inductor"]["fxgraph_cache_hit"],
        "launches while compiling": len(driver.launches),
        "report": json.loads(inductor_ext.report().to_json())["decisions"],
        "calls": from_two_threads(driver, call),
    }


def saved_module(driver, path):
    """The launches of a module that was generated from `programs.wide`."""
    with inductor_config.patch(compile_threads=1):
        module = PyCodeCache.load(path.read_text())
    return launches(driver, lambda: module.call(programs.operands(programs.WIDE)))


def region(driver, artifacts):
    """The row of a region that is compiled by itself, timed and verified, in the middle of a compile."""
    with (
        mock.patch.object(upsample, "_LARGE", 1),
        mock.patch.object(triton, "compile", wraps=triton.compile) as build,
        config.patch(mode="force"),
    ):
        compile_for_the_gpu(
            lambda x: F.interpolate(x, (16, 16), mode="bilinear"), torch.zeros(2, 8, 8, 8).half()
        )
    (row,) = json.loads(inductor_ext.report().to_json())["rewrites"]
    kernels = len({launch.binary.cubin for launch in driver.launches})
    return {"row": row, "kernels": kernels, "built outside the workers": build.call_count}


def attention(driver, artifacts):
    """Two layers that share a mask, and a decoding step: their rows, and our launches in one call."""

    def attend(q, k, seen):
        return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1) @ k

    def fn(x, seen):
        return attend(attend(x, x, seen), x, seen), attend(x[:, :, :1], x, seen[:1])

    before = len(inductor_ext.report().rewrites)
    with (
        config.patch(mode="force", _only="^attention (64x64 w4 s3)|^attention_decode 16x64"),
        mock.patch.object(AsyncCompile, "triton", autospec=True, side_effect=AsyncCompile.triton) as build,
    ):
        call = compile_for_the_gpu(fn, torch.zeros(1, 2, 320, 64).half(), torch.ones(320, 320).bool())
    rows = [row for row in inductor_ext.report().rewrites[before:] if row.winner != "pdl"]
    sources = {it.args[2] for it in build.call_args_list}
    return {
        "times": [list(row.times) for row in rows],
        "launches": len(launches(driver, call)),
        "built twice": len(sources) - len({"".join(source.split()) for source in sources}),
    }


def hashes(driver, artifacts):
    """Triton's key for a caller of one of our parts, with that part new to the process and then known."""

    def key():
        @triton.jit
        def caller(x):
            groups.stack(x)

        return caller.cache_key

    groups.stack.hash, groups.stack.used_global_vals = None, {}
    return [key(), key()]


def stacked(driver, artifacts):
    """For each launch in tuning on slices: if it is ours, and how many offsets lead to the tuner's memory."""
    blocks, make = [], inputs.Buffers.__missing__

    def noted(buffers, name):
        blocks.append(make(buffers, name))
        return blocks[-1]

    x, w = (torch.zeros(size, dtype=torch.bfloat16) for size in ((256, 256), (8, 256, 256)))
    driver.launches.clear()
    with (
        config.patch(mode="force", effort="none", _only=PINGPONG),
        mock.patch.object(inputs.Buffers, "__missing__", noted),
    ):
        compile_for_the_gpu(lambda x, w, other: F.linear(x, w[5]).relu() + other[5], x, w, w.clone())
    starts = {block.data_ptr() for block in blocks}
    return [
        [launch.ours, sum(type(it) is int and it + w[:5].nbytes in starts for it in launch.arguments)]
        for launch in driver.launches
    ]


def spills(driver, artifacts):
    """The refusals of untimed kernels, with each launcher."""
    seen = []
    for rows, static in ((128, True), (192, False)):
        args = [torch.zeros(size, dtype=torch.bfloat16) for size in ((rows, 64), (64, 64), (64,))]
        with (
            mock.patch.object(driver, "spills", 100),
            config.patch(effort="none", _only="tensor_core 32x32"),
            inductor_config.patch(use_static_triton_launcher=static, compile_threads=2 if static else 1),
        ):
            compile_for_the_gpu(product, *args)
        decision = inductor_ext.report()[-1]
        seen.append([decision.ours, [why for why in set(decision.refusals.values()) if "spills" in why]])
    return seen


def tritons_launcher(driver, artifacts):
    with inductor_config.patch(use_static_triton_launcher=False, compile_threads=1):
        return from_two_threads(driver, compiled(product, PINGPONG))


def recorded(driver, artifacts):
    """The calls that `compare` would set against their limits."""
    recorder = limits.Recorder(lambda: None)
    recorder.record(compiled(product, PINGPONG), ())
    return [[call.kind, call.flops, call.bytes] for call in recorder.calls]


def cpp_wrapper(driver, artifacts):
    """What a launcher tells the C++ wrapper of its scratch, when that builds it at its first launch."""
    told = []
    with (
        inductor_config.patch({"triton.store_cubin": True, "compile_threads": 1}),
        mock.patch.object(
            CachingAutotuner, "save_gpu_kernel", lambda _, __, it: told.append(it.global_scratch)
        ),
    ):
        (launch,) = launches(driver, compiled(product, PINGPONG))
    return {"told": told[-1], **launch}


def profiling(driver, artifacts):
    """Whether the repairs of the PTX were on, for each build of a template."""
    repaired, keyed = [], _ptx.keyed

    def noted(source):
        repaired.extend([_ptx._active.get()] * source.name.startswith("triton_tem"))
        return keyed(source)

    with (
        inductor_config.patch(profile_bandwidth=True, compile_threads=1),
        mock.patch.object(_ptx, "keyed", noted),
        mock.patch.object(DebugAutotuner, "run", CachingAutotuner.run),
    ):
        compiled(product, "tensor_core 64x64x64")
    return repaired


if __name__ == "__main__":
    *names, path = sys.argv[1:]
    with stubbed() as stub:
        print(json.dumps({name: globals()[name](stub, Path(path)) for name in names}))
