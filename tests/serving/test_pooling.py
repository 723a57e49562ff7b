"""A real embedding model and a real reranker, quantized as they load, against transformers."""

import pytest
import torch

from tests.serving.served import ours

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/gpusim runs it with no GPU"),
]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
PASSAGES = ["Paris is the capital of France.", "Lyon is a city in France.", "Cats sleep a lot."]
SETTINGS = {"dtype": "bfloat16", "max_model_len": 64, "enforce_eager": True, "runner": "pooling"}
SETTINGS |= {"attention_config": {"backend": "TRITON_ATTN"}, "skip_tokenizer_init": False}


def in_transformers(name, model_class, *texts):
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(name)(*texts, return_tensors="pt")
    with torch.no_grad():
        return model_class.from_pretrained(name)(**inputs)[0][0]


def test_an_embedding_model(log):
    from transformers import AutoModel

    texts = [QUESTION, *PASSAGES]
    with ours(EMBEDDER, **SETTINGS) as llm:
        got = torch.tensor([each.outputs.embedding for each in llm.embed(texts)])
    want = torch.stack([in_transformers(EMBEDDER, AutoModel, text).mean(0) for text in texts])
    cosines = torch.cosine_similarity(got, want)
    print(f"Cosines with transformers' embeddings: {cosines}")
    assert "24 linear layers on cutlass" in log.text
    assert cosines.min() > 0.99
    assert (got[1:] @ got[0]).argsort(descending=True).tolist() == [0, 1, 2]


def test_a_reranker(log):
    from transformers import AutoModelForSequenceClassification as Classifier

    with ours(RERANKER, **SETTINGS) as llm:
        got = torch.tensor([each.outputs.score for each in llm.score(QUESTION, PASSAGES)])
    want = torch.cat([in_transformers(RERANKER, Classifier, QUESTION, each) for each in PASSAGES])
    print(f"Scores are {got}, and in transformers {want}")
    assert "24 linear layers on cutlass" in log.text
    assert (got - want).abs().max() < 0.05 * (want.max() - want.min())
    assert got.argsort().equal(want.argsort())
