import json
import sys
from pathlib import Path

import numpy as np
from datasets import Dataset
from samples import QUESTIONS, TEXTS, embed

table = {"text": TEXTS, "vector": [embed(text) for text in TEXTS]}
queries = np.float32([embed(question) for question in QUESTIONS])


def answers(dataset):
    scores, rows = dataset.get_nearest_examples("vector", queries[0], k=4)
    all_scores, numbers = dataset.search_batch("vector", queries, k=3)
    return [scores.tolist(), rows["text"], all_scores.tolist(), numbers.tolist()]


kinds = {"l2": {}, "product": {"metric_type": 0}, "factory": {"string_factory": "Flat"}}
if "--inverted" in sys.argv:
    kinds["inverted"] = {"string_factory": "IVF2,Flat", "train_size": len(TEXTS)}
seen = []
for name, options in kinds.items():
    dataset, again = Dataset.from_dict(table), Dataset.from_dict(table)
    dataset.add_faiss_index("vector", batch_size=7, **options)
    dataset.save_faiss_index("vector", f"{name}.faiss")
    again.load_faiss_index("vector", f"{name}.faiss")
    seen += [answers(dataset), answers(again)]
Path("answers.json").write_text(json.dumps(seen))
