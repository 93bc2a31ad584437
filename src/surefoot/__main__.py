"""Makes `python -m surefoot` the same as the `surefoot` command."""

import sys

from surefoot._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
