"""Compiles every OpenCL program with AMD's and Intel's compilers, which need no card.

Each micro-kernel's scan must hold its matrix instruction. Run it with `make compile-opencl`.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from surefoot._backends.opencl import assigner, pruned, sources
from surefoot._backends.opencl import micro_kernels as kernels
from surefoot._backends.opencl.programs import BUILD_OPTIONS
from surefoot._backends.opencl.sources import Extra
from surefoot._protocols.metrics import Measure

AMD = {
    "gfx90a": (kernels.CDNA, "v_mfma_i32_16x16x16i8"),
    "gfx942": (kernels.CDNA, "v_mfma_i32_16x16x32_i8"),
    "gfx1100": (kernels.RDNA3, "v_wmma_i32_16x16x16_iu8"),
    "gfx1201": (kernels.RDNA4, "v_wmma_i32_16x16x16_iu8"),
}
INTEL = {"pvc": (kernels.INTEL_MAX, "dpas.8x8"), "acm-g10": (kernels.ARC_A, "dpas.8x8")}
_XMX = "-Dcl_intel_subgroup_matrix_multiply_accumulate"


class RefusedError(Exception):
    pass


def assembly(target, program):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.cl").write_text(program.source)
        if target in AMD:
            line = f"clang-19 {BUILD_OPTIONS} -target amdgcn-amd-amdhsa -mcpu={target} -nogpulib"
            command = [*line.split(), "-O3", "-S", "kernel.cl", "-o", "kernel.asm"]
        else:
            command = ["ocloc", "compile", "-file", "kernel.cl", "-device", target]
            command += ["-options", f"{BUILD_OPTIONS} {_XMX}"]
        dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": name}
        done = subprocess.run(
            command, cwd=folder, env=os.environ | dump, capture_output=True, text=True
        )
        if done.returncode:
            raise RefusedError(f"{target}: {done.stdout}{done.stderr}")
        return "".join(path.read_text() for path in folder.glob("*.asm"))


def scan(micro_kernel, shape, extra=0):
    return sources.scanning(micro_kernel, shape, "int8", Measure.PRODUCT, False, extra)


def check_scan(target, micro_kernel, shape, instruction, extra=0):
    program = scan(micro_kernel, shape, extra)
    found = len(re.findall(rf"\b{instruction}", assembly(target, program)))
    assert found, f"{target}: no {instruction} in {shape}"
    return f"{target}: {found} {instruction} in {tuple(shape)}" + (
        f", {extra.name}" if extra else ""
    )


def check_kmeans(target, micro_kernel, instruction):
    for listing in (False, True):
        code = assembly(target, assigner.scanning(micro_kernel, "int8", False, listing))
        assert re.search(rf"\b{instruction}", code), f"{target}: no {instruction} for k-means"
    return f"{target}: {instruction} in both scans of k-means"


def check_other(target, name, program):
    assert assembly(target, program), f"{target}: no code for {name}"
    return f"{target}: {name} compiles"


def check_width_probe():
    """The backend tells Intel's two widths apart by whether this builds."""
    assert assembly("acm-g10", sources.eight_lanes())
    try:
        assembly("pvc", sources.eight_lanes())
    except RefusedError:
        return "eight lanes build for Arc A and not for Max"
    raise AssertionError("eight lanes build for Intel Max, which would be taken for an Arc A")


def other_programs(float64):
    manhattan = ("float32", Measure.MANHATTAN, False)
    yield "the portable scan", scan(kernels.PORTABLE, kernels.PORTABLE.shapes[0])
    yield "the float32 scan", sources.scanning(kernels.FLOAT32, kernels.FLOAT32.few, *manhattan)
    yield "selection", sources.selecting("int8", Measure.PRODUCT, False)
    yield "filtered selection", sources.selecting("int8", Measure.PRODUCT, False, True)
    yield "selection in cells", sources.selecting("int8", Measure.PRODUCT, False, Extra.LISTED)
    yield "gathering", sources.gathering()
    yield "the product", sources.multiplying(float64, True, False)
    yield "the tree", sources.walking(3, Measure.CHORD, float64)
    if float64:
        yield "packing", sources.packing(sources.Variant(True, True))
        yield "the rest of k-means", assigner.exact_program(sources.Variant(True, True))
        yield "cells", pruned.bounding(sources.Variant(True, True))
        yield "prefixes", pruned.projecting(sources.Variant(True, True))
        yield "ranking", sources.ranking(sources.Variant(True, True))
        yield "sparse ranking", sources.ranking(sources.Variant(False, True), sparse=True)
        yield "narrowing", sources.narrowing(sources.Variant(True, True), sources.Measure.CHORD)


def main():
    checks = [check_width_probe]
    for target, (kernel, instruction) in (AMD | INTEL).items():
        shapes = filter(None, (*kernel.shapes, kernel.few))
        checks += [partial(check_scan, target, kernel, shape, instruction) for shape in shapes]
        for extra in Extra:
            checks.append(
                partial(check_scan, target, kernel, kernel.shapes[-1], instruction, extra)
            )
        checks.append(partial(check_kmeans, target, kernel, instruction))
    for target in ("gfx1100", *INTEL):
        programs = other_programs(float64=target != "acm-g10")
        checks += [partial(check_other, target, *program) for program in programs]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for line in pool.map(lambda check: check(), checks):
            print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
