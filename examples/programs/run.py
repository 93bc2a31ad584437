"""Runs one of the programs beside this file: python run.py cnn [DEVICE]

None of them knows of surefoot. Each has a `build`, which gives its step, its state and its inputs.
"""

import importlib
import sys

import numpy as np

name, *device = sys.argv[1:]
program = importlib.import_module(name)
step, state, inputs = program.build()

if hasattr(program, "torch"):
    from surefoot.torch import Loop
else:
    from surefoot.jax import Loop

loop = Loop(step, *device)
for epoch in range(5):
    state, outputs = loop.run(state, inputs=inputs)
    print(f"epoch {epoch}: mean output {np.asarray(outputs).mean(0)} on {loop.report.device}")
