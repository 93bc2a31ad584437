"""Compiles the product kernels for a GPU that is not here, and reads their instructions.

    python tests/product/compile_product_kernels.py sm_90

It needs a process of its own, without TRITON_INTERPRET. A failed assertion is the exit code.
"""

import re
import runpy
import sys
from pathlib import Path

import torch

from surefoot._backends.triton.card import Card
from surefoot._backends.triton.product import TritonMultiplier

harness = runpy.run_path(str(Path(__file__).parents[1] / "triton" / "compile_kernels.py"))


def kernels_of(target, call, *arguments):
    with harness["compiling"](target) as compiled:
        call(*arguments)
    return {binary.name: binary for binary in compiled}


def sums_outside(binary):
    """Whether the running total stays out of the matrix unit: one product starts from zero."""
    return re.search(r"tt\.dot %\w+, %\w+, %cst", binary.asm["ttir"])


def main(target):
    card = Card("cpu")
    card.hopper = target == "sm_90"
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
    print(f"{target}: the product kernels compile")


if __name__ == "__main__":
    main(sys.argv[1])
