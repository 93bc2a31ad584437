"""Compiles the product kernels for a GPU that is not here, and reads their instructions.

    python tests/product/compile_product_kernels.py sm_90 [bfloat16] [float16] [tf32] [float32]

The kernels of the check are compiled for the types that are named.
It needs a process of its own, without TRITON_INTERPRET. A failed assertion is the exit code.
"""

import re
import runpy
import sys
from pathlib import Path

import torch

from surefoot._backends.triton.card import Card
from surefoot._backends.triton.product import TritonMultiplier
from surefoot._matmul.framework import rounding_of
from surefoot._matmul.recompute import entry_bound
from surefoot._protocols.matmul import CheckBounds
from surefoot._util.arrays import dtype_name

harness = runpy.run_path(str(Path(__file__).parents[1] / "triton" / "compile_kernels.py"))


def kernels_of(target, call, *arguments):
    with harness["compiling"](target) as compiled:
        call(*arguments)
    return {binary.name: binary for binary in compiled}


def sums_outside(binary):
    """Whether the running total stays out of the matrix unit: one product starts from zero."""
    return re.search(r"tt\.dot %\w+, %\w+, %cst", binary.asm["ttir"])


def main(target, *check_types):
    card = Card("cpu")
    card.hopper, card.processors = target == "sm_90", 4
    multiplier = TritonMultiplier(card)
    if target.startswith("sm_"):
        multiplier._projection = "tf32x3"
    a = torch.zeros(1, 512, 512)

    def on_matrix_units(binary):
        return harness["has_matrix_instruction"](binary, target)

    kernels = kernels_of(target, multiplier.multiply, a, a, "auto")
    assert set(kernels) == {"find_peaks", "split_rows", "split_product"}
    assert on_matrix_units(kernels["split_product"])
    assert sums_outside(kernels["split_product"])

    plain = kernels_of(target, multiplier.multiply, a, a.mT, "ieee")["plain_product"]
    assert not re.search(r"\.tf32|_xf32", plain.asm.get("ptx") or plain.asm["amdgcn"])
    assert target == "gfx942" or not on_matrix_units(plain)  # CDNA's multiply in true float32

    half = kernels_of(target, multiplier.multiply, a.half(), a.half().mT, "auto")["plain_product"]
    assert on_matrix_units(half)
    assert sums_outside(half)

    assert kernels_of(target, multiplier.project, a, torch.zeros(1, 512, 32))

    for name in check_types:
        dtype, narrowed = getattr(torch, name, torch.float32), "tf32" if name == "tf32" else None
        c, reports = torch.zeros(1, 512, 512, dtype=dtype), torch.zeros(2, 4, dtype=torch.int64)
        rounding = rounding_of(dtype_name(c), narrowed)
        bounds = CheckBounds(0.01, 0.0, bool(rounding.terms), entry_bound(rounding, 512))
        check = multiplier.check_for(c, c.mT, c, None, bounds)
        kernels = kernels_of(target, check.repair, c, c, c, None, 0, reports, 1)
        assert len(kernels) == 4
        assert name != "bfloat16" or on_matrix_units(kernels["project_rows"])
    print(f"{target}: the product kernels compile")


if __name__ == "__main__":
    main(*sys.argv[1:])
