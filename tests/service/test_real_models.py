"""Real models give one answer: called directly, and in every kind of worker."""

import os

import pytest

import oakum
from service.common import LONG, pids, quietly
from service.models import Held, each, outcomes, together
from support import isolated
from support.driver import wait_until

TEXTS = ["A ship's seams are packed with tarred rope.", "GPUs run out of memory."]


@pytest.fixture(scope="module")
def sources():
    hub = pytest.importorskip("huggingface_hub")
    try:
        files = ["*.json", "*.txt", "model.safetensors", "1_Pooling/*"]
        folder = hub.snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
        return folder, hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("needs the Hugging Face hub")


@isolated(on="none", timeout=280, env={"OMP_NUM_THREADS": "1"})
def test_five_ways_to_run_four_real_models_give_equal_answers(sources):
    quietly()
    folder, onnx_file = sources

    def load(device):
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        import onnxruntime
        import sentence_transformers
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        encoder = oakum.shared_weights(lambda: transformers.AutoModel.from_pretrained(folder).eval())
        sentences = oakum.shared_weights(
            lambda: sentence_transformers.SentenceTransformer(folder, device="cpu")
        )
        session = onnxruntime.InferenceSession(onnx_file)
        series = jax.jit(lambda x: (1 / (x + jax.numpy.arange(1000))).sum())

        def answer(texts):
            if texts is None:
                os.abort()
            encoded = encoder(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state
            (exported,) = session.run(None, dict(tokenizer(texts, padding=True, return_tensors="np")))
            outputs = encoded, sentences.encode(texts), exported, series(0.1)
            return [(str(each.dtype), each.tolist()) for each in outputs]

        return answer

    def fault(service):
        assert isinstance(service.submit(None).exception(LONG), oakum.WorkerDied)

    answers = {}
    with oakum.Service(load, standby=1) as service:
        answers["first"], standby = service.wait_ready(4 * LONG)(TEXTS), pids(service, "standby")
        fault(service)
        answers["promoted standby"] = service(TEXTS)
        assert pids(service, "active") == standby
    with oakum.Service(load, idle=2) as service:
        service.wait_ready(4 * LONG)
        fault(service)
        answers["after a fault"] = service(TEXTS)
        wait_until(lambda: service.health().state == "asleep")
        answers["after a wake"] = service(TEXTS)
    direct = load(oakum.cpu())(TEXTS)
    assert [dtype for dtype, _ in direct] == ["torch.float32", "float32", "float32", "float64"]
    assert [way for way, answer in answers.items() if answer != direct] == []


@isolated(on="none", timeout=280, env={"OMP_NUM_THREADS": "1"})
def test_batched_embeddings_match_single_ones(sources, tmp_path):
    import numpy as np

    def load(device):
        import sentence_transformers

        model = sentence_transformers.SentenceTransformer(sources[0], device="cpu")
        return Held(oakum.batched(lambda texts: model.encode(texts, batch_size=64), max_size=64))

    texts = [" ".join(["Tarred rope seals seam", *map(str, range(count))]) for count in range(24)]
    with oakum.Service(load) as service:
        single = [service.method("run")(text) for text in texts]
        merged = outcomes(together(service, tmp_path, each(*texts)))
        assert service.health().batches == len(texts) + 1
    assert np.abs(np.array(single) - merged).max() < 1e-6 < np.abs(np.diff(single, axis=0)).max(axis=1).min()
