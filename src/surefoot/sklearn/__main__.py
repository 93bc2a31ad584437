"""`python -m surefoot.sklearn script.py`: run a program under the patch."""

import argparse
import sys

from surefoot._errors import SurefootError
from surefoot._util.programs import parse_program
from surefoot.sklearn import patch, summary


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m surefoot.sklearn",
        description="Run a program with scikit-learn's neighbour searches sent to surefoot.",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu, or a device's name")
    parser.add_argument(
        "--force", action="store_true", help="also take searches that scikit-learn does sooner"
    )
    parser.add_argument("--quiet", action="store_true", help="print no summary at the end")
    args, program = parse_program(parser)
    try:
        patch(args.device, force=args.force)
    except SurefootError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    try:
        program.run()
    finally:
        if not args.quiet:
            print(summary(), file=sys.stderr)


if __name__ == "__main__":
    main()
