"""safetensors, and the tensors of `torch.save`. Neither runs any code from the file."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from packaging.version import Version

from surefoot._util.progress import advance
from surefoot._util.validation import as_array
from surefoot.formats._optional import MissingLibraryError, require
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._vectors import Vectors

# What torch wrote before it used zip archives: a pickle of one fixed number.
OLD_TORCH_MAGIC = b"\x80\2\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
# Before this release, a crafted file could run code even under `weights_only` (CVE-2025-32434).
_SAFE_TORCH = Version("2.6.0.dev0")


def is_safetensors(source: Source) -> bool:
    """It begins with the length of a JSON header, and that header."""
    head = source.bytes_at(0, 10)
    return head[4:] == b'\0\0\0\0{"' and any(head[:4])


def read_safetensors(source: Source, options: Options) -> Vectors:
    safetensors = require("safetensors", "safetensors")
    try:
        with source.as_path() as path:
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in names}
                name = options.choose_array(source, shapes)
                dtype = file.get_slice(name).get_dtype()
            in_torch = dtype.startswith("F8")
            if in_torch or dtype == "BF16":  # Importing ml_dtypes teaches NumPy bfloat16.
                require("torch" if in_torch else "ml_dtypes", f"{dtype} safetensors")
            with safetensors.safe_open(path, "pt" if in_torch else "numpy") as file:
                if len(shape := shapes[name]) == 2 and all(shape):
                    rows = _in_blocks(source, options, name, file.get_slice(name), shape)
                else:
                    rows = _as_rows(source, name, file.get_tensor(name))
    except safetensors.SafetensorError as error:
        raise source.error(f"the safetensors file is cut short or damaged ({error})") from error
    return Vectors(rows, notes=(f"using array {name}",))


def _as_rows(source: Source, name: str, tensor: Any) -> Any:
    """In NumPy, with the types that it lacks widened exactly to float32."""
    try:
        return as_array(tensor, f"array {name}")
    except (TypeError, RuntimeError) as error:
        raise source.error(str(error)) from error


def _in_blocks(
    source: Source, options: Options, name: str, tensor: Any, shape: tuple[int, ...]
) -> Any:
    spool, step = options.spool(), block_rows(shape[1])
    for start in range(0, shape[0], step):
        spool.append(_as_rows(source, name, tensor[start : min(start + step, shape[0])]))
        advance(spool.count, shape[0])
    return spool.finish()


def read_torch(source: Source, options: Options) -> Vectors:
    torch = require("torch", "PyTorch")
    if Version(torch.__version__) < _SAFE_TORCH:
        raise MissingLibraryError(
            f"{source.name}: torch {torch.__version__} cannot load a file without the risk of "
            "running code from it. Install 2.6 or later, or use safetensors"
        )
    tensors = dict(_tensors(torch, _load(torch, source), ""))
    name = options.choose_array(source, {key: tuple(it.shape) for key, it in tensors.items()})
    if tensors[name].layout != torch.strided:
        raise source.error(f"array {name} is sparse; save its `to_dense()` instead")
    rows = _as_rows(source, name, tensors[name])
    return Vectors(rows, notes=(f"using array {name}",) if len(tensors) > 1 else ())


def _load(torch: Any, source: Source) -> Any:
    mapped = source.path is not None and source.bytes_at(0, 2) == b"PK"
    source.file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            file = source.path if mapped else source.file
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except MemoryError:
        raise
    except Exception as error:  # torch has no one exception for damage.
        if needed := re.search(r"(?<=GLOBAL )[\w.]+|TorchScript", str(error)):
            raise source.error(
                f"the file holds {needed[0]}, which is never loaded because loading can run code. "
                "Save plain tensors instead"
            ) from error
        # Its own advice is to load the file unsafely.
        problem = type(error).__name__ if "weights_only" in str(error) else str(error)[:120]
        raise source.error(f"the PyTorch file is cut short or damaged ({problem})") from error


def _tensors(torch: Any, value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every tensor in nested containers, under a name such as `model.weight`."""
    if isinstance(value, torch.Tensor):
        yield name or "tensor", value
    elif isinstance(value, list | tuple) and _are_rows(torch, value):
        yield name or "tensor", torch.stack([row.detach().reshape(-1) for row in value])
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(torch, item, f"{name}.{key}" if name else str(key))


def _are_rows(torch: Any, items: Any) -> bool:
    """Whether these are vectors of one length and type, each alone or in a batch of one."""
    if not items or not all(isinstance(item, torch.Tensor) for item in items):
        return False
    alike = len({(item.shape, item.dtype) for item in items}) == 1
    return alike and items[0].ndim > 0 and items[0].shape[:-1] in ((), (1,))
