"""Chooses a command, runs it, and turns its failures into a message and an exit code.

A command is the module of its name, with `add_arguments(parser)` and `run(args) -> int`. It is
imported only once it is chosen, so that `surefoot --help` pays for none of them.
"""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from surefoot._cli import streams
from surefoot._errors import BadTypeError, BadValueError, SurefootError

# Each command, and its line of help.
COMMANDS = {
    "demo": "search real vectors on the best device, and check the answers",
    "knn": "find the exact nearest neighbours of the vectors in a file",
    "dedup": "find the groups of near-duplicate vectors, or those to keep",
    "kmeans": "cluster the vectors in a file",
    "verify": "measure the recall of another tool's answers",
    "check-product": "find the wrong tiles of a matrix product",
    "devices": "list the devices that surefoot can use",
    "doctor": "find out why a device is missing, wrong, slow or busy while idle",
    "run": "start a program so that an idle AMD card stays idle",
    "bench": "time surefoot beside the peers that are installed",
}

# 0 is success, and 1 is a check that ran and failed; commands return those themselves.
EXIT_BAD_INPUT = 2
EXIT_CANNOT_RUN = 3
# What a shell reports for a process that SIGINT or SIGPIPE ended.
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141

_EPILOG = """\
examples:
  surefoot demo
  surefoot knn base.fvecs queries.fvecs -k 100 -o truth.ivecs
  surefoot knn embeddings.npy --metric cosine --radius 0.02
  surefoot verify base.fvecs queries.fvecs answers.ivecs

`surefoot COMMAND --help` describes a command.

exit codes:
  0 done, 1 a check failed, 2 bad arguments or input, 3 no device, memory or disk for the work
"""


class _PrintVersion(argparse.Action):
    """Like argparse's own version action, but reads the package's metadata only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        from importlib import metadata

        try:
            version = metadata.version("surefoot")
        except metadata.PackageNotFoundError:
            version = "(a source tree that is not installed)"
        print(f"surefoot {version}")
        parser.exit()


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """The parser of the command `chosen`, or the top one if there is no such command."""
    parser = argparse.ArgumentParser(
        prog="surefoot",
        description="Exact nearest-neighbour search and dependable compute on any vendor's GPU.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == chosen:
            module = importlib.import_module(f"surefoot._cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(_run=module.run)
            return command
    return parser


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    args, left_over = parser.parse_known_args(argv)
    if not left_over:
        return args
    # Before Python 3.13, argparse misses an optional file that follows an option.
    try:
        return parser.parse_intermixed_args(argv)
    except TypeError:  # It cannot do this for a parser that has commands of its own.
        return parser.parse_args(argv)


def _dispatch(argv: Sequence[str]) -> int:
    chosen = argv[0] if argv and argv[0] in COMMANDS else None
    parser = _parser(chosen)
    try:
        args = _parse(parser, argv[1:] if chosen else argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if chosen is None:
        parser.print_help(sys.stderr)
        return EXIT_BAD_INPUT
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        return int(args._run(args))


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"surefoot: warning: {message}", file=sys.stderr)


def _fail(message: object, code: int) -> int:
    with suppress(OSError):  # Standard error itself may be what failed.
        print(f"surefoot: error: {message}", file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (by default the process's own) and return its exit code."""
    streams.prepare()
    try:
        code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:
        return EXIT_CLOSED_PIPE
    except KeyboardInterrupt:
        print("surefoot: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except (BadValueError, BadTypeError) as error:
        return _fail(error, EXIT_BAD_INPUT)
    except SurefootError as error:
        return _fail(error, EXIT_CANNOT_RUN)
    except MemoryError as error:
        return _fail(f"out of memory. {error}".strip(), EXIT_CANNOT_RUN)
    except OSError as error:
        wrong_path = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
        return _fail(
            f"{error.filename}: {error.strerror}" if error.filename else error,
            EXIT_BAD_INPUT if isinstance(error, wrong_path) else EXIT_CANNOT_RUN,
        )
    finally:
        streams.discard_unwritable()
    return code
