"""`python -m surefoot.faiss script.py`: run a program under the patch."""

import argparse

from surefoot._util.programs import run_patched
from surefoot.faiss import patch, summary


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m surefoot.faiss",
        description="Run a program with FAISS's flat indexes on surefoot. FAISS is not needed.",
    )
    run_patched(parser, lambda args: patch(args.device), summary)


if __name__ == "__main__":
    main()
