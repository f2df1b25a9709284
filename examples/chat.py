"""Streams a small language model's answers to several readers at once, from one copy of it in one worker.

A reader that leaves, here after --words words, stops its generation and frees its thread for the next.
"""

import argparse
import asyncio
import functools
import sys
import threading
from collections.abc import Iterator

import oakum

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why does a ship float?", "Name three knots.", "What is tar made from?"]


class Writer:
    """Threads share the model, which only reads its weights. Each stream has its own cache of attention."""

    def __init__(self, source: str, device: oakum.Device) -> None:
        import torch  # Only workers need these, and they take seconds.
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)  # Every thread of the worker gets this mode.
        build = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, source, dtype="float32")
        self.model = oakum.shared_weights(lambda: build().to(device))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        # A tokenizer keeps each call's options in itself, so two calls at once could swap them.
        self.lock = threading.Lock()
        self.tokens_made = 0

    def __call__(self, prompt: str, most_tokens: int) -> Iterator[str]:
        """One token is made for each item. `model.generate` in a thread would go on after its reader left."""
        with self.lock:
            if self.tokenizer.chat_template:
                turn = [{"role": "user", "content": prompt}]
                prompt = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
            ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        room = self.model.config.max_position_embeddings - ids.shape[1]
        if not ids.numel() or room <= 0:
            raise ValueError("The prompt is empty, or too long for the model.")
        ids, cache, answer, shown = oakum.to(ids), None, [], ""
        for left in reversed(range(min(most_tokens, room))):
            output = self.model(ids, past_key_values=cache, use_cache=True)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            answer.append(ids.item())
            is_last = not left or answer[-1] == self.tokenizer.eos_token_id
            with self.lock:
                self.tokens_made += 1
                text = self.tokenizer.decode(answer, skip_special_tokens=True)
            if is_last or not text.endswith("\N{REPLACEMENT CHARACTER}"):  # A letter may take several tokens.
                yield text[len(shown) :]
                shown = text
            if is_last:
                return

    def count(self) -> int:
        return self.tokens_made


async def read(write: oakum.Service, number: int, prompt: str, options: argparse.Namespace) -> None:
    text = ""
    async with write.astream(prompt, options.tokens) as pieces:
        async for piece in pieces:
            text += piece
            print(f"{number}: {piece!r}", flush=True)
            if len(text.split()) > options.words:
                break
    print(f"Answer {number}: {' '.join(text.split()[: options.words])}")


async def read_all(write: oakum.Service, options: argparse.Namespace) -> None:
    readers = (read(write, number, prompt, options) for number, prompt in enumerate(options.prompts, start=1))
    for number, error in enumerate(await asyncio.gather(*readers, return_exceptions=True), start=1):
        if error is not None:
            print(f"Answer {number} failed: {error}", file=sys.stderr)
    while write.health().running:  # Each stream ends after the token that it is working on.
        await asyncio.sleep(0.01)
    print(f"The model made {await write.method('count').acall()} tokens.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="one for each reader")
    parser.add_argument("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    parser.add_argument("--tokens", type=int, default=500, help="the most in an answer (default: 500)")
    parser.add_argument("--words", type=int, default=20, help="after which a reader leaves (default: 20)")
    options = parser.parse_args()
    try:
        with oakum.Service(functools.partial(Writer, options.model), concurrency=4, timeout=60) as write:
            asyncio.run(read_all(write.wait_ready(), options))
            return int(write.health().failed > 0)
    except oakum.OakumError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
