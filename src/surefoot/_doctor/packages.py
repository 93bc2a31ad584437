"""Finds compute packages whose versions do not match. It reads metadata, and imports none."""

import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from surefoot._doctor.results import Result, Status
from surefoot._util import install_advice
from surefoot._util.install_advice import sentence

_SHOWN = (
    "surefoot",
    "numpy",
    "wgpu",
    "pyopencl",
    "torch",
    "triton",
    "jax",
    "jaxlib",
    "scikit-learn",
)
_WATCHED = re.compile(
    r"surefoot|numpy|scipy|wgpu|pyopencl|pytools|cffi|torch|(pytorch-)?triton.*"
    r"|jax|jaxlib|jax-(cuda|rocm|metal).*"
    r"|scikit-learn.*|daal(4py)?|dpctl|dpnp|faiss-.*|mkl|onemkl-.*|dpcpp-cpp-rt"
    r"|intel-(cmplr|sycl|opencl|openmp|extension-for).*|nvidia-.*|rocm.*"
)
# Each set is built together, but not every member pins the others.
_RELEASED_TOGETHER = (
    re.compile(r"jaxlib|jax-cuda\d+-(plugin|pjrt)"),
    re.compile(r"scikit-learn-intelex|daal"),
    re.compile(r"dpcpp-cpp-rt|intel-(cmplr-lib-rt|cmplr-lib-ur|sycl-rt|opencl-rt)"),
)
# Each set installs one module, so the last to be installed overwrites the others' files.
_CONFLICTING = (install_advice.TRITON_PACKAGES, re.compile(r"faiss-(cpu|gpu.*)"))


class Package(NamedTuple):
    version: str
    requirements: list[str]


def installed() -> dict[str, Package]:
    """The watched packages. Of two with one name, the one that Python would import."""
    found: dict[str, Package] = {}
    for each in metadata.distributions():
        fields = each.metadata
        name = canonicalize_name(fields["Name"]) if fields and "Name" in fields else ""
        if _WATCHED.fullmatch(name) and name not in found and "Version" in fields:
            found[name] = Package(fields["Version"], each.requires or [])
    return dict(sorted(found.items()))


def assess(packages: Mapping[str, Package], torch_build: str | None = None) -> Result:
    versions = {name: package.version for name, package in packages.items()}
    figures = {"versions": versions}
    listing = _listed(versions, (name for name in _SHOWN if name in versions))
    broken = [*_unmet(packages, torch_build), *_mismatched(versions)]
    doubled = list(_overwritten(versions, torch_build))
    if not broken and not doubled:
        return Result("packages", Status.PASS, f"versions match: {listing}", figures=figures)
    problems, remedies = zip(*broken, *doubled, strict=True)
    status = Status.FAIL if broken else Status.WARN
    summary = "packages do not match, which can make a GPU hang or vanish"
    return Result("packages", status, summary, [*problems], [*dict.fromkeys(remedies)], figures)


def _unmet(packages: Mapping[str, Package], torch_build: str | None) -> Iterator[tuple[str, str]]:
    for name, package in packages.items():
        for line in package.requirements:
            try:
                needed = Requirement(line)
            except InvalidRequirement:
                continue
            # An absent one is no mismatch: conda and system packages leave no such metadata.
            other = packages.get(canonicalize_name(needed.name))
            if other is None or (needed.marker and not needed.marker.evaluate({"extra": ""})):
                continue
            version = _parsed(other.version)
            if version and not needed.specifier.contains(version, prereleases=True):
                wanted = f"{needed.name}{needed.specifier}"
                problem = f"{name} {package.version} needs {wanted}, but {other.version} is here"
                if _is_vendors_own(canonicalize_name(needed.name), packages, torch_build):
                    yield problem, f"{_reinstall_torch(torch_build)} Choose a release that fits."
                else:
                    yield problem, f'pip install "{wanted}"'


def _is_vendors_own(name: str, packages: Iterable[str], torch_build: str | None) -> bool:
    """Whether asking pip for this package by name could replace a vendor's build with PyPI's."""
    is_triton = install_advice.TRITON_PACKAGES.fullmatch
    others = [each for each in packages if is_triton(each) and each != "triton"]
    return bool((name == "torch" or is_triton(name)) and (others or torch_build in ("rocm", "xpu")))


def _reinstall_torch(torch_build: str | None) -> str:
    if vendor := install_advice.TORCH_BUILDS.get(torch_build or ""):
        return sentence(install_advice.for_triton(vendor, torch_build))
    return "Uninstall torch and every Triton, and install torch's build for your GPU."


def _mismatched(versions: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for family in _RELEASED_TOGETHER:
        parsed = {name: _parsed(versions[name]) for name in versions if family.fullmatch(name)}
        if len({(version.major, version.minor) for version in parsed.values() if version}) > 1:
            problem = f"{_listed(versions, parsed)} must come from one release"
            yield problem, f"Install one version of {', '.join(parsed)}."


def _overwritten(versions: Mapping[str, str], torch_build: str | None) -> Iterator[tuple[str, str]]:
    for family in _CONFLICTING:
        names = [name for name in versions if family.fullmatch(name)]
        if len(names) > 1:
            problem = f"{_listed(versions, names)} overwrite each other's files"
            if family is install_advice.TRITON_PACKAGES:
                yield problem, _reinstall_torch(torch_build)
            else:
                yield problem, f"pip uninstall {' '.join(names)}; then install just one of them."


def _parsed(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None


def _listed(versions: Mapping[str, str], names: Iterable[str]) -> str:
    return ", ".join(f"{name} {versions[name]}" for name in names)
