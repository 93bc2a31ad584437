"""The progress bar of a run."""

import sys
from typing import Any


def progress_bar(total: int | None, shown: bool) -> Any:
    """It appears after a second. A log file keeps every redraw, so it gets few."""
    from tqdm import tqdm

    live = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(
        total=total,
        unit=" steps",
        delay=1.0 if live else 10.0,
        mininterval=0.1 if live else 10.0,
        miniters=1,
        leave=not live,
        disable=not shown or sys.stderr is None,
    )
