import json
from pathlib import Path

from langchain_community.vectorstores import FAISS
from langchain_community.vectorstores.utils import DistanceStrategy
from langchain_core.embeddings import Embeddings
from samples import QUESTIONS, TEXTS, embed


class Seeded(Embeddings):
    def embed_documents(self, texts):
        return [embed(text) for text in texts]

    def embed_query(self, text):
        return embed(text)


def store_of(numbers, **options):
    texts, about = [TEXTS[i] for i in numbers], [{"odd": i % 2} for i in numbers]
    return FAISS.from_texts(texts, Seeded(), about, ids=list(map(str, numbers)), **options)


def answers(store):
    scored = [
        store.similarity_search_with_score(question, **options)
        for question in QUESTIONS[:5]
        for options in ({"k": 4}, {"k": 99}, {"k": 3, "filter": {"odd": 1}})
    ]
    varied = store.max_marginal_relevance_search(QUESTIONS[0], k=4)
    return [[[[found.id, float(score)] for found, score in each] for each in scored], str(varied)]


seen, trusted = [], {"allow_dangerous_deserialization": True}
for name, options in {
    "l2": {},
    "unit": {"normalize_L2": True},
    "product": {"distance_strategy": DistanceStrategy.MAX_INNER_PRODUCT},
}.items():
    store = store_of(range(20), **options)
    store.merge_from(store_of(range(20, 28), **options))
    store.delete(["3", "21"])
    store.add_texts(TEXTS[28:], [{"odd": 0}, {"odd": 1}], ids=["28", "29"])
    store.save_local(name)
    if not Path(f"{name}.pickle").exists():  # Otherwise another run left it.
        Path(f"{name}.pickle").write_bytes(store.serialize_to_bytes())
    pickled = Path(f"{name}.pickle").read_bytes()
    seen += [
        answers(store),
        answers(FAISS.load_local(name, Seeded(), **trusted, **options)),
        answers(FAISS.deserialize_from_bytes(pickled, Seeded(), **trusted, **options)),
    ]
Path("answers.json").write_text(json.dumps(seen))
