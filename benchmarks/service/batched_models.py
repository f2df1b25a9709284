"""What the batching benchmarks serve: two models with random weights, and a stand-in for each on the CPU."""

import os
import resource
import time

import numpy as np

import oakum

VOCABULARY = 30_522
#: A text that starts with one of these kills its worker's context, or raises.
FATAL, RAISES = VOCABULARY, 0

# The shape of all-MiniLM-L6-v2.
MINI_LM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


def as_array(texts):
    ids = np.array(texts)
    if RAISES in ids[:, 0]:
        raise ValueError("This text is refused.")
    return ids


def load_encoder(device):
    import torch
    from transformers import BertConfig, BertModel

    def build():
        torch.manual_seed(0)
        config = BertConfig(vocab_size=VOCABULARY, **MINI_LM)
        return BertModel(config, add_pooling_layer=False).to(str(device)).eval()

    model = oakum.shared_weights(build)

    @oakum.batched(max_size=64)
    def embed(texts):
        with torch.inference_mode():
            ids = torch.from_numpy(as_array(texts)).to(str(device))
            return model(ids).last_hidden_state.mean(1).cpu().numpy()

    return embed


def load_resnet(device):
    import torch
    import torchvision

    model = oakum.shared_weights(lambda: torchvision.models.resnet50().to(str(device)).eval())

    @oakum.batched(max_size=32)
    def classify(images):
        with torch.inference_mode():
            return model(torch.from_numpy(np.stack(images)).to(str(device))).cpu().numpy()

    return classify


def load_stand_in(device):
    """It sleeps for as long as the encoder takes on a GPU, at any size, and its fault is a crash."""
    table = oakum.shared_weights(lambda: np.random.default_rng(0).random((VOCABULARY, 384), np.float32))

    @oakum.batched(max_size=64)
    def embed(texts):
        ids = as_array(texts)[:, 0]
        time.sleep(0.003)
        if FATAL in ids:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        return table[ids]

    return embed


def load_resnet_stand_in(device):
    """It stacks the images, and sleeps for as long as ResNet-50 takes on 32."""

    @oakum.batched(max_size=32)
    def classify(images):
        batch = np.stack(images)
        time.sleep(0.009)
        return batch.reshape(len(batch), -1)[:, :1000].copy()

    return classify
