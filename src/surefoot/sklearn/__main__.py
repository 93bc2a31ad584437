"""`python -m surefoot.sklearn script.py`: run a program under the patch."""

import argparse
import importlib.util
import os
import runpy
import sys

from surefoot._errors import SurefootError
from surefoot.sklearn import patch, summary


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m surefoot.sklearn",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a program with scikit-learn's neighbour searches sent to surefoot.",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu, or a device's name")
    parser.add_argument(
        "--force", action="store_true", help="also take searches that scikit-learn does sooner"
    )
    parser.add_argument("--quiet", action="store_true", help="print no summary at the end")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module instead of a script"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    command = (args.module or []) + args.script
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("name a script, or a module with -m")
    if not args.module and not os.path.exists(command[0]):
        parser.error(f"there is no file {command[0]}")
    # Only the outermost package, since finding a module within one would run it.
    if args.module and not importlib.util.find_spec(command[0].partition(".")[0]):
        parser.error(f"there is no module {command[0]}")
    try:
        patch(args.device, force=args.force)
    except SurefootError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    sys.argv = command
    try:
        if args.module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            if not sys.flags.safe_path:  # as Python does for a script
                sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
            runpy.run_path(command[0], run_name="__main__")
    finally:
        if not args.quiet:
            print(summary(), file=sys.stderr)


if __name__ == "__main__":
    main()
