"""Compiles the native core as each platform would, and reads the assembly: `make cross-compile`.

CMake supplies the commands, so its choice of files and flags is under test too. Only the float32
scans may use a fused multiply-add, so one in float64 anywhere is a fault. zig supplies a clang and
the headers of macOS and Windows. Nothing is linked or run. The arguments name targets.
"""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ZIG = Path(importlib.util.find_spec("ziglang").origin).parent
FUSED = re.compile(
    r"^\s+(vfn?m(add|sub)\w*[sp]d\b"  # x86
    r"|fn?m(add|sub)\s+d\d|fml[as](\.2?d\s|\s+(d\d|v\d+\.2d))).*",  # Arm
    re.MULTILINE,
)
# As Itanium and MSVC mangle a kernel's name.
KERNEL = r"_ZN8surefoot\d+k([A-Z]\w+?)E\b|\?k(\w+)@surefoot@@3UKernel@1@B"
X86 = {"Portable", "Avx2", "Avx512", "Avx512Vnni"}
ARM = {"Portable", "NeonDot", "NeonI8mm"}


def headers(system, flag):
    """zig's libc++ has no configuration file, and takes these macros instead."""
    folders = ["libcxx/include", "libcxxabi/include", "include", f"libc/include/any-{system}-any"]
    macros = ["HAS_THREADS", "HAS_MONOTONIC_CLOCK", "HAS_LOCALIZATION", "HAS_WIDE_CHARACTERS"]
    return [
        *(word for folder in folders for word in (flag, str(ZIG / "lib" / folder))),
        *(f"-D_LIBCPP_{macro}=1" for macro in macros),
        *("-D_LIBCPP_ABI_VERSION=1", "-D_LIBCPP_ABI_NAMESPACE=__1", "-D_LIBCPP_NO_VCRUNTIME"),
        *("-D_LIBCPP_HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE", "-D_LIBCPP_PSTL_BACKEND_SERIAL"),
        "-D_LIBCPP_ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
    ]


@dataclass
class Target:
    compiler: list[str]
    cmake: dict[str, str]
    kernels: dict[str, set[str]]
    """For each processor, the kernels that must be compiled and offered."""
    prefix: str = ""
    """What this compiler needs before one of clang's own flags."""
    archiver: str = "ar"


def macos(**kernels):
    compiler = [str(ZIG / "zig"), "clang", "--driver-mode=g++", "--target=arm64-apple-macos11"]
    cmake = {
        "SYSTEM_NAME": "Darwin",
        "SYSTEM_PROCESSOR": "arm64",
        "OSX_ARCHITECTURES": ";".join(kernels),
        "OSX_SYSROOT": str(ZIG),
        "TRY_COMPILE_OSX_ARCHITECTURES": "arm64",  # two would need lipo
        "INSTALL_NAME_TOOL": "false",
    }
    return Target([*compiler, "-nostdinc", *headers("darwin", "-isystem")], cmake, kernels)


def clang_cl():
    compiler = [str(ZIG / "zig"), "clang", "--driver-mode=cl", "--target=x86_64-pc-windows-msvc"]
    cmake = {"SYSTEM_NAME": "Windows", "SYSTEM_PROCESSOR": "AMD64", "RC_COMPILER": "false"}
    compiler += [*headers("windows", "-imsvc"), f"/FI{Path(__file__).with_name('clang_cl.h')}"]
    return Target(compiler, cmake, {"AMD64": X86}, "/clang:", "lib")


TARGETS = {
    "clang": Target(
        ["clang++"],
        {},
        {"x86_64": X86 | {"Amx"}} if os.uname().machine == "x86_64" else {"aarch64": ARM},
    ),
    "clang-cl": clang_cl(),
    "macos-x86_64": macos(x86_64=X86),
    "macos-arm64": macos(arm64=ARM),
    "macos-universal2": macos(x86_64=X86, arm64=ARM),
}


def run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(map(str, command))}\n{done.stderr}")
    return done.stdout


def script(path, command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    return path


def commands(target, folder):
    """Each file of the core, and the command that CMake would compile it with."""
    options = {
        "CXX_COMPILER": script(folder / "compiler", target.compiler),
        "BUILD_TYPE": "Release",
        "EXPORT_COMPILE_COMMANDS": "ON",
        **target.cmake,
    }
    if target.cmake:  # there is no linker for it
        options |= {
            "AR": script(folder / "ar", [str(ZIG / "zig"), target.archiver]),
            "RANLIB": script(folder / "ranlib", [str(ZIG / "zig"), "ranlib"]),
        }
        options["TRY_COMPILE_TARGET_TYPE"] = "STATIC_LIBRARY"
    defines = [f"-DCMAKE_{name}={value}" for name, value in options.items()]
    run(["cmake", "-S", Path(__file__).parent, "-B", folder, *defines])
    entries = json.loads((folder / "compile_commands.json").read_text())
    return {
        Path(entry["file"]): entry["command"]
        for entry in entries
        if "surefoot_core.dir" in entry["command"]
    }


def assembly(target, processor, file, command, *flags):
    # Leave out the files, and the other half of a universal2 build.
    command = re.sub(r" (-o |/Fo).*", "", command)
    command = re.sub(rf" -arch (?!{processor})\w+", "", command)
    flags = [target.prefix + flag for flag in ("-S", "-o-", *flags)]
    return run([*shlex.split(command), *flags, "--", file])


def kernels_in(text, pattern):
    return {"".join(names) for names in re.findall(pattern, text, re.MULTILINE)}


def check(name, processor, files, pool):
    target = TARGETS[name]
    jobs = {file.name: (target, processor, file, command) for file, command in files.items()}
    # The pragma must do without the flag, so clang's default is put back.
    compiled = {file: pool.submit(assembly, *job, "-ffp-contract=on") for file, job in jobs.items()}
    # This overrides the pragma, and shows that fusion would be seen.
    control = jobs["avx2.cpp" if "Avx2" in target.kernels[processor] else "rerank.cpp"]
    control = pool.submit(assembly, *control, "-ffp-contract=fast")

    texts = {file: job.result() for file, job in compiled.items()}
    faults = [
        f"{file} has a fused multiply-add: {' '.join(found[0].split())}"
        for file, text in texts.items()
        if (found := FUSED.search(text))
    ]
    if not FUSED.search(control.result()):
        faults.append("no fused multiply-add was found in a build that asks for them")
    defined = kernels_in("\n".join(texts.values()), rf'^[_"]?(?:{KERNEL})"?:')
    offered = kernels_in(texts["dispatch.cpp"], KERNEL)
    if not defined == offered == target.kernels[processor]:
        faults.append(f"it compiles the kernels {sorted(defined)} and offers {sorted(offered)}")
    verdict = "; ".join(faults) or f"kernels {', '.join(sorted(defined))}; nothing is fused"
    print(f"{'FAILED' if faults else 'ok'}  {name} ({processor}): {verdict}", flush=True)
    return not faults


def main(names):
    if unknown := set(names) - set(TARGETS):
        sys.exit(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    passed = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in names or TARGETS:
            with tempfile.TemporaryDirectory() as folder:
                files = commands(TARGETS[name], Path(folder))
                passed += [check(name, it, files, pool) for it in TARGETS[name].kernels]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
