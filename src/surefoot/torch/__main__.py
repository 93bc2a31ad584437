"""`python -m surefoot.torch script.py`: run a program with its matrix products checked."""

import argparse
import atexit
import contextlib
import sys

from surefoot._matmul.framework import MIN_WORK
from surefoot._util.programs import parse_program
from surefoot.torch import _cards, checked


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m surefoot.torch",
        description="Run a program with torch's large matrix products checked and repaired.",
    )
    parser.add_argument(
        "--min-work",
        type=int,
        default=MIN_WORK,
        metavar="N",
        help="check products of at least so many multiply-adds (default: 512 cubed)",
    )
    parser.add_argument("--quiet", action="store_true", help="print no counts at the end")
    args, program = parse_program(parser)
    if args.min_work < 0:
        parser.error("--min-work must be at least 0")

    # The block stays open until Python exits, as the program's threads may outlast its last line.
    block = contextlib.ExitStack()
    atexit.register(block.close)
    counts = block.enter_context(checked(min_work=args.min_work))
    if not args.quiet:
        block.callback(lambda: print(f"surefoot: {counts}", file=sys.stderr))
    try:
        program.run()
    finally:
        _cards.settle()  # an error at exit would not change the exit status


if __name__ == "__main__":
    main()
