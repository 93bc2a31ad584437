"""Running a user's script or module as Python would, for the `python -m surefoot.*` commands."""

import argparse
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from surefoot._errors import SurefootError


@dataclass(frozen=True)
class Program:
    argv: list[str]
    """The script's path or the module's name, then its arguments."""
    is_module: bool

    def run(self) -> None:
        """Runs it as `__main__`. Its exceptions pass through, `SystemExit` included."""
        sys.argv = list(self.argv)
        if self.is_module:
            runpy.run_module(self.argv[0], run_name="__main__", alter_sys=True)
            return
        if not sys.flags.safe_path:  # as Python does for a script
            sys.path[0] = os.path.dirname(os.path.realpath(self.argv[0]))
        path = os.path.join(os.getcwd(), self.argv[0])
        if pkgutil.get_importer(path) or path.endswith(".pyc"):  # no source file
            runpy.run_path(path, run_name="__main__")
            return
        # Python makes __file__ absolute and leaves argv[0] as typed. runpy gives both one value.
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


def parse_program(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Program]:
    """The options that `parser` already has, and the program named after them.

    Exits with a usage error if the command line names no program, or one that does not exist.
    """
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module instead of a script"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    argv = (args.module or []) + args.script
    if argv[:1] == ["--"]:
        del argv[0]
    if not argv:
        parser.error("name a script, or a module with -m")
    if not args.module and not os.path.exists(argv[0]):
        parser.error(f"there is no file {argv[0]}")
    # Only the outermost package, since finding a module within one would run it.
    if args.module and not importlib.util.find_spec(argv[0].partition(".")[0]):
        parser.error(f"there is no module {argv[0]}")
    return args, Program(argv, bool(args.module))


def run_patched(
    parser: argparse.ArgumentParser,
    patch: Callable[[argparse.Namespace], object],
    summary: Callable[[], object],
) -> None:
    """Adds --device and --quiet, patches, runs the program, and prints the summary in any case."""
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu, or a device's name")
    parser.add_argument("--quiet", action="store_true", help="print no summary at the end")
    args, program = parse_program(parser)
    try:
        patch(args)
    except SurefootError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    try:
        program.run()
    finally:
        if not args.quiet:
            print(summary(), file=sys.stderr)
