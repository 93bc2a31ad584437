"""Triton's interpreter, as a backend."""

import functools
import os


@functools.cache
def _patch_once_a_launch():
    """The interpreter patches all of triton.language at each inner call, which is half its time."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def interpreted_backend():
    assert os.environ.get("TRITON_INTERPRET") == "1"
    from surefoot._backends.triton import tuning
    from surefoot._backends.triton.backend import TritonBackend

    _patch_once_a_launch()
    tuning.FEW_ROWS = 256  # or no case that it can afford would reach the selection from many rows
    return TritonBackend("cpu")
