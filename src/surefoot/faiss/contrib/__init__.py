"""The parts of `faiss.contrib` that concern flat indexes."""
