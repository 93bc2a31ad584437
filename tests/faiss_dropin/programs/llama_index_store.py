import json
from pathlib import Path

import faiss
from llama_index.core import (
    MockEmbedding,
    QueryBundle,
    StorageContext,
    VectorStoreIndex,
    load_index_from_storage,
)
from llama_index.core.schema import TextNode
from llama_index.vector_stores.faiss import FaissMapVectorStore, FaissVectorStore
from samples import DIMS, QUESTIONS, TEXTS, embed


def answers(index):
    retriever = index.as_retriever(similarity_top_k=4)
    queries = [QueryBundle(question, embedding=embed(question)) for question in QUESTIONS[:5]]
    return [[[found.text, found.score] for found in retriever.retrieve(each)] for each in queries]


# Every text comes with its vector, so the model and the splitter are never called.
seen, unused = [], {"embed_model": MockEmbedding(embed_dim=DIMS), "transformations": [list]}
for name, store in {
    "flat": FaissVectorStore(faiss.IndexFlatL2(DIMS)),
    "mapped": FaissMapVectorStore(faiss.IndexIDMap2(faiss.IndexFlatIP(DIMS))),
}.items():
    nodes = [TextNode(text=text, id_=str(i), embedding=embed(text)) for i, text in enumerate(TEXTS)]
    storage = StorageContext.from_defaults(vector_store=store)
    index = VectorStoreIndex(nodes, storage_context=storage, **unused)
    if name == "mapped":
        index.delete_nodes(["2", "11"])
    storage.persist(name)
    loaded = type(store).from_persist_dir(name)
    storage = StorageContext.from_defaults(vector_store=loaded, persist_dir=name)
    seen += [answers(index), answers(load_index_from_storage(storage, **unused))]
Path("answers.json").write_text(json.dumps(seen))
