"""The `surefoot` command: one module for each command, listed in `main`."""
