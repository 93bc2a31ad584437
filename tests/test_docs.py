"""Runs every Python example in the README and the docs, and follows their links.

An example may use the sample values below without defining them. A named GPU becomes the CPU, and
UMAP and scanpy, which the tests do not install, become stand-ins.
"""

import re
import subprocess
import sys

import pytest
from support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
GPU_NAME = re.compile(r'"(gpu|(cuda|rocm|wgpu):\d)"(, "wgpu:\d")*')

SAMPLES = """
from unittest import mock
import numpy as np
import surefoot
import surefoot as sf
import surefoot.formats

X = data = vectors = np.random.default_rng(0).random((300, 384), np.float32)
queries, ids, y = data[:5].copy(), np.arange(300), np.arange(300) % 3
names, index, path = [f"row {i}" for i in ids], sf.Index(data), "shops.sfi"
umap = scanpy = adata = mock.Mock()
with open("glove.txt", "w") as file:
    file.writelines(f"word{i} {i}.5 1.25 -{i}.75\\n" for i in range(9))
"""
TRAINING = """
import torch
import surefoot.torch

model, criterion = torch.nn.Linear(8, 3), torch.nn.CrossEntropyLoss()
images, labels = torch.rand(5, 16, 8), torch.randint(3, (5, 16))
"""
FOR_PAGE = {
    "loops.md": TRAINING + "dataset, batch = [*zip(images[0], labels[0])], images[0]\n",
    "data-parallel.md": TRAINING
    + """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler, loader = torch.optim.lr_scheduler.StepLR(optimizer, 5), [*zip(images, labels)]
""",
    "products.md": TRAINING
    + """
import jax

x, y, step = images[0], labels[0], jax.numpy.matmul
""",
    "scaling.md": """
import distributed

class LoopbackClient(distributed.Client):
    def __init__(self):
        super().__init__(processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None)

distributed.Client = LoopbackClient
np.save("rows.npy", data)
a, b = data, data.T
""",
    "scikit-learn.md": """
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
""",
}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    examples = GPU_NAME.sub('"cpu"', "\n".join(EXAMPLE.findall(page.read_text("utf-8"))))
    script = SAMPLES + FOR_PAGE.get(page.name, "") + examples
    for framework in re.findall(r"^import (torch|jax|optax)\b", script, re.MULTILINE):
        pytest.importorskip(framework, reason=f"{framework} is not installed")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in PAGES[0].read_text("utf-8")
