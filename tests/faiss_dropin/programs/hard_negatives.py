import json
from pathlib import Path

from datasets import Dataset
from samples import QUESTIONS, TEXTS
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import mine_hard_negatives

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
pairs = Dataset.from_dict({"question": QUESTIONS, "answer": TEXTS})
mined = mine_hard_negatives(
    pairs, model, range_max=8, use_faiss=True, faiss_batch_size=16, output_scores=True
)
Path("answers.json").write_text(json.dumps([list(row.values()) for row in mined]))
