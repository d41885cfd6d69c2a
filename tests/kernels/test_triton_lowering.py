"""Each Triton kernel lowers through jax-triton, and compiles for an H100, with no GPU.

Triton is either interpreted or compiled for the life of a process, so the work runs in a process of its own.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from easydel.kernels import attention, compiling_for, grouped_matmul, rms_norm, token_logprobs
from tests.kernels import stand_ins
from tests.kernels.cases import attention_case, grouped_case, loss_case
from tests.kernels.compare import Case
from tests.kernels.paged import SERVED

ATTENTION_KERNELS = ["attention_dk_dv", "attention_dq", "attention_forward"]
LOSS_KERNELS = ["loss_gradient", "loss_statistics"]
GROUPED_KERNELS = ["grouped_by_group", "grouped_by_row", "grouped_by_row"]
IDS = np.ones((1, 4096), np.int32)
JOBS = {
    "llama": (attention, attention_case(1, 4096, 4096, 32, 8, 64, 64, segment_ids=IDS), "bfloat16", ATTENTION_KERNELS),
    "options": (
        attention,
        attention_case(1, 300, 333, 4, 1, 128, 128, bias=(4, 300, 333), sinks=True, softcap=30.0, window=np.int32(9)),
        "bfloat16",
        ATTENTION_KERNELS,
    ),
    "loss": (token_logprobs, loss_case((4096,), 2048, 128_256, softcap=30.0), "bfloat16", LOSS_KERNELS),
    "norm": (
        rms_norm,
        Case({"x": (4096, 2304), "weight": (2304,)}, (4096, 2304)),
        "bfloat16",
        ["rms_norm_backward", "rms_norm_forward"],
    ),
    "experts": (grouped_matmul, grouped_case(32768, 2048, 768, [256] * 128), "bfloat16", GROUPED_KERNELS),
    "experts_float8": (
        grouped_matmul,
        grouped_case(8192, 2880, 2880, [1024] * 8, float8=True),
        "bfloat16",
        GROUPED_KERNELS,
    ),
    "widest": (attention, attention_case(1, 512, 512, 4, 2, 512, 512), "bfloat16", ATTENTION_KERNELS),
    "experts_float32": (grouped_matmul, grouped_case(8192, 512, 512, [1024] * 8), "float32", GROUPED_KERNELS),
    "widest_float32": (attention, attention_case(1, 512, 512, 4, 2, 512, 512), "float32", ATTENTION_KERNELS),
    "float32": (attention, attention_case(1, 512, 512, 4, 2, 64, 64), "float32", ATTENTION_KERNELS),
    "wide": (attention, attention_case(1, 512, 512, 4, 2, 256, 256), "bfloat16", ATTENTION_KERNELS),
    "wide_float32": (attention, attention_case(1, 512, 512, 4, 2, 256, 256), "float32", ATTENTION_KERNELS),
}
PAGED = {f"paged_{name}": call for name, call in SERVED.items()}
H100_SHARED_BYTES = 227 * 1024


def lower(name):
    if name in PAGED:
        return PAGED[name].trace(platform="triton").lower(lowering_platforms=("cuda",)).as_text()
    function, case, dtype, _ = JOBS[name]
    return case.lower(partial(function, platform="triton"), dtype, "cuda")


def build(names):
    """Lower each job, and assemble the PTX that jax-triton would hand to the driver."""
    from jax_triton import triton_lib

    to_ptx, built = triton_lib.compile_ttir_to_ptx_inplace, []

    def assemble(ttir, backend, options, capability):
        result = to_ptx(ttir, backend, options, capability)
        cubin = backend.make_cubin(result.binary, {}, options, capability)
        built.append({"name": result.name, "shared": result.shared_mem_bytes, "is_elf": cubin[:4] == b"\x7fELF"})
        return result

    triton_lib.compile_ttir_to_ptx_inplace = assemble
    for name in names:
        with compiling_for(stand_ins.H100):
            text = lower(name)
        print(json.dumps({"calls": text.count("@triton_kernel_call"), "kernels": built}))
        built.clear()


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["llama", "options", "loss", "norm", "experts", "experts_float8", "widest"], id="bfloat16"),
        pytest.param(list(PAGED), id="paged"),
        pytest.param(
            ["float32", "wide", "wide_float32", "widest_float32", "experts_float32"],
            id="small_blocks",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_lowers_and_compiles_for_sm_90(names):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.test_triton_lowering", *names],
        cwd=Path(__file__).parents[2],
        env=environment | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for name, report in zip(names, map(json.loads, done.stdout.splitlines()), strict=True):
        expected = ["paged_attention"] if name in PAGED else JOBS[name][-1]
        assert report["calls"] >= len(expected)
        assert sorted(kernel["name"] for kernel in report["kernels"]) == expected
        assert all(kernel["is_elf"] and kernel["shared"] <= H100_SHARED_BYTES for kernel in report["kernels"])


if __name__ == "__main__":
    build(sys.argv[1:])
