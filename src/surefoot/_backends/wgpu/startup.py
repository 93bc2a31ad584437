"""Spares a new process two of wgpu-py's costs. Nothing here changes what wgpu does on a card."""

import contextlib
import re
import sys
from typing import Any

from cffi import model
from wgpu.backends.wgpu_native import extras
from wgpu.backends.wgpu_native._ffi import ffi

from surefoot._util import heartbeat

_SIMPLE_TYPE = re.compile(r"(?:struct )?(\w+) ?(\*|\[\])?")


def shorten() -> None:
    """Call it before the adapters are listed."""
    _look_types_up(ffi._parser)
    # No OpenGL adapter is used, and loading EGL takes 0.13 s (H200). In the user's process the
    # instance is theirs too.
    if sys.platform == "linux" and heartbeat.in_worker():
        with contextlib.suppress(RuntimeError):  # it has been made already
            extras.set_instance_extras(backends=["Vulkan"])


def _look_types_up(parser: Any) -> None:
    """At its first use of each C type, cffi parses all of wgpu's type names again, for 20 ms.

    A first search uses about forty. Nearly all are a known name, or a pointer to or array of one.
    """
    parse = parser.parse_type

    def parse_type(text: str) -> Any:
        simple = _SIMPLE_TYPE.fullmatch(text)
        if simple is None:
            return parse(text)
        name, suffix = simple.groups()
        kind = "struct" if text.startswith("struct ") else "typedef"
        if known := getattr(parser, "_declarations", {}).get(f"{kind} {name}"):
            base, qualifiers = known
        elif name in model.PrimitiveType.ALL_PRIMITIVE_TYPES:
            base, qualifiers = model.PrimitiveType(name), 0
        else:
            return parse(text)
        if suffix == "*":
            return model.PointerType(base, qualifiers)
        return model.ArrayType(base, None) if suffix else base

    parser.parse_type = parse_type
