"""A photo model, a speech model and a text model take turns on a card that is too small for all three.

Each is a service with idle="needed", and nothing else tells them of each other. --room takes the rest of a
larger card. With no GPU they run on the CPU, where all three stay loaded.
"""

import argparse
import contextlib
import functools
import time
import wave
from pathlib import Path

import numpy as np
from classifier import MODEL, Classifier, read_rgb
from photos import printable

import oakum
from oakum.testing import hog

SPEECH, TEXT = "openai/whisper-tiny", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RATE, MOST_SECONDS = 16_000, 30


def load_speech(source, device):
    import transformers

    transformers.logging.set_verbosity_error()

    def build():
        kind = transformers.WhisperForConditionalGeneration
        model = kind.from_pretrained(source) if source else kind(transformers.WhisperConfig())
        return model.to(device).eval()

    model, prepare = oakum.shared_weights(build), transformers.WhisperFeatureExtractor()
    decode = (
        transformers.AutoTokenizer.from_pretrained(source).decode
        if source
        else lambda tokens, **_: str(tokens)
    )

    def transcribe(samples):
        features = prepare(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(oakum.to(features), max_new_tokens=200 if source else 4)[0].tolist()
        return decode(tokens, skip_special_tokens=True).strip()

    return transcribe


def load_text(source, device):
    import torch
    import transformers

    def build():
        kind = transformers.DistilBertForSequenceClassification
        model = kind.from_pretrained(source) if source else kind(transformers.DistilBertConfig())
        return model.to(device).eval()

    model = oakum.shared_weights(build)
    encode = transformers.AutoTokenizer.from_pretrained(source).encode if source else str.encode

    def judge(text):
        tokens = list(encode(text))
        if len(tokens) > model.config.max_position_embeddings:
            raise ValueError(
                f"The text has {len(tokens)} tokens, and may have {model.config.max_position_embeddings}."
            )
        with torch.inference_mode():
            return model.config.id2label[int(model(oakum.to(torch.tensor([tokens]))).logits.argmax())]

    return judge


def read_speech(path):
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getsampwidth()) != (RATE, 2) or file.getnframes() > MOST_SECONDS * RATE:
            raise ValueError(f"{path} must have 16 bits at 16 kHz, and at most {MOST_SECONDS} seconds")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return frames.reshape(-1, file.getnchannels()).mean(1, np.float32) / 32768


def main():
    import skimage

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, default=Path(skimage.data_dir) / "chelsea.png")
    parser.add_argument("--speech", type=Path, help="a WAV file (default: a second of silence)")
    parser.add_argument("--text", default="Three models on one small card, and I love it.")
    parser.add_argument("--room", default="2GiB", help="how much of the card to leave free (default: 2GiB)")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        try:
            speech = read_speech(options.speech) if options.speech else np.zeros(RATE, np.float32)
            jobs = {
                "photo": (Classifier, MODEL, read_rgb(options.photo)),
                "speech": (load_speech, SPEECH, speech),
                "text": (load_text, TEXT, options.text),
            }
            if oakum.gpus():
                stack.enter_context(hog(leave=options.room))
        except (OSError, EOFError, ValueError, wave.Error) as error:
            parser.error(printable(str(error)))

        services = {
            name: stack.enter_context(
                oakum.Service(
                    functools.partial(load, None if options.random_weights else source), idle="needed"
                )
            )
            for name, (load, source, _) in jobs.items()
        }
        for name in [*jobs] * 2:
            start = time.monotonic()
            answer = services[name](jobs[name][2])
            took = time.monotonic() - start
            away = [other for other, service in services.items() if service.health().state == "asleep"]
            print(
                f"{name}: {printable(str(answer))} ({took:.1f} s; off the card: {', '.join(away) or 'none'})"
            )


if __name__ == "__main__":
    main()
