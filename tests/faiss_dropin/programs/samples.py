"""Texts and vectors for the programs in this folder, which know nothing of surefoot."""

import itertools
import zlib

import numpy as np

PEOPLE = ["baker", "pilot", "gardener", "violinist", "dentist", "sailor"]
DEEDS = ["lost a key", "bought a horse", "painted the fence", "missed the train", "won a prize"]
TEXTS = [f"The {who} {did} on Monday." for who, did in itertools.product(PEOPLE, DEEDS)]
QUESTIONS = [f"Which {who} {did}?" for who, did in itertools.product(PEOPLE, DEEDS)]
DIMS = 24


def embed(text):
    random = np.random.default_rng(zlib.crc32(text.encode()))
    return random.standard_normal(DIMS, np.float32).tolist()
