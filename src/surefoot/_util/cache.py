"""Where surefoot keeps what is slow to make and safe to lose: compiled kernels and timings."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """It may not exist yet, and may not be writable. RuntimeError if the user has no home."""
    chosen = os.environ.get("SUREFOOT_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("surefoot", appauthor=False, opinion=False))
