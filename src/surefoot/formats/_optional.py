"""Imports the libraries that only some formats need."""

import importlib
from typing import Any

from surefoot._errors import SurefootError


class MissingLibraryError(SurefootError, ImportError):
    """A format needs a library that is not installed."""


def require(module: str, format_name: str) -> Any:
    library = module.partition(".")[0]
    try:
        importlib.import_module(library)
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingLibraryError(
            f"{format_name} files need {library}, which cannot be imported ({error}). "
            f"Install it with: pip install {library}"
        ) from error
