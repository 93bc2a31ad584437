"""What happens when a program asks for a part of FAISS that is not here."""

import functools
import re
from typing import Any, NoReturn

from surefoot.faiss._conventions import FaissError


def not_flat(what: str) -> FaissError:
    return FaissError(
        f"{what} is not supported: surefoot.faiss has only the exact, flat indexes (IndexFlat, "
        "IndexFlatL2 and IndexFlatIP, alone or in an IndexIDMap or IndexIDMap2)"
    )


def full_name(value: object) -> str:
    """Its class with the module, which tells FAISS's own classes from their namesakes here."""
    return f"{type(value).__module__}.{type(value).__name__}"


@functools.cache
def attribute(name: str) -> type:
    """Other index types can be named, as in annotations and `isinstance`, but not built."""
    if not re.match("(Gpu)?Index[A-Z0-9]", name):
        raise AttributeError(f"surefoot.faiss has no {name!r}; it covers only FAISS's flat indexes")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_flat(name)

    return type(name, (), {"__new__": refuse, "__module__": "surefoot.faiss"})
