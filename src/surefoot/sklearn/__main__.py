"""`python -m surefoot.sklearn script.py`: run a program under the patch."""

import argparse

from surefoot._util.programs import run_patched
from surefoot.sklearn import patch, summary


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m surefoot.sklearn",
        description="Run a program with scikit-learn's neighbour searches sent to surefoot.",
    )
    parser.add_argument(
        "--force", action="store_true", help="also take searches that scikit-learn does sooner"
    )
    run_patched(parser, lambda args: patch(args.device, force=args.force), summary)


if __name__ == "__main__":
    main()
