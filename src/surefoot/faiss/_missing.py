"""What happens when a program asks for a part of FAISS that is not here."""

import functools
import re
import sys
from typing import Any, NoReturn

from surefoot.faiss._conventions import FaissError

_REMEDY = "With FAISS installed, surefoot.faiss.patch() leaves what surefoot lacks to FAISS"
# Where FAISS defines its classes. Its pickles name the one for the processor that wrote them.
CLASS_MODULES = re.compile(r"swigfaiss\w*|loader")
# The families of FAISS 1.16's other index types.
_OTHER_INDEXES = re.compile(
    "(Gpu)?Index(2Layer|AdditiveQuantizer|Binary|Cagra|EDEN|FastScan|Flat1D|FlatCodes|HNSW|IVF|LSH"
    "|Flat(IP|L2)?Panorama|Lattice|LocalSearchQuantizer|NNDescent|NSG|NeuralNetCodec|PQ|PiPNN"
    "|PreTransform|Product|Proxy|QINCo|RaBitQ|Random|Refine|Replicas|Residual|RowwiseMinMax|SQ|SVS"
    "|ScalarQuantizer|Shards|SplitVectors)"
)


def not_supported(what: str) -> FaissError:
    return FaissError(
        f"{what} is not supported: surefoot.faiss's indexes are its own IndexFlat, IndexFlatL2, "
        f"IndexFlatIP and IndexBinaryFlat, alone or in an id map of the same kind. {_REMEDY}"
    )


def full_name(value: object) -> str:
    """Its class with the module, which tells FAISS's own classes from their namesakes here."""
    return f"{type(value).__module__}.{type(value).__name__}"


def no_such(name: str) -> str:
    """It does not claim that FAISS has the name, nor that the name is no part of flat search."""
    return f"surefoot.faiss has no {name!r}. It has only a part of FAISS's names. {_REMEDY}"


@functools.cache
def attribute(name: str) -> Any:
    """Other index types can be named, as in annotations and `isinstance`, but not built."""
    if CLASS_MODULES.fullmatch(name):
        return sys.modules["surefoot.faiss"]
    if not _OTHER_INDEXES.match(name):
        raise AttributeError(no_such(name))

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_supported(name)

    return type(name, (), {"__new__": refuse, "__module__": "surefoot.faiss"})
