"""Embeds every line of a text file, unattended. Run it again after Ctrl-C or a crash, and it continues.

A batch that does not fit on the GPU is split. One that raises, faults or hangs is halved until the line at
fault is found. Only that line goes without a vector, and the next run tries it again.

Each line gets one row in the SQLite table lines(number, vector, problem). Numbers start at 1, and
numpy.frombuffer(vector, "float32") reads a vector. The exit status is 1 if a line with text has none.
"""

import argparse
import contextlib
import functools
import hashlib
import itertools
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import oakum

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: Far more than a model reads. Tokenizing all of a huge line would take minutes.
MOST_CHARACTERS = 100_000
EMPTY = "empty"

Line = tuple[int, str]
Row = tuple[int, bytes | None, str | None]


class Embedder:
    """It is made in each worker. Only the first reads the model: the others map its weights."""

    def __init__(self, source: str, device: oakum.Device) -> None:
        import transformers  # Only workers need it, and it takes seconds.

        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = oakum.shared_weights(lambda: transformers.AutoModel.from_pretrained(source).to(device))
        self.model.requires_grad_(False)
        self.most_tokens = min(self.tokenizer.model_max_length, self.model.config.max_position_embeddings)

    def __call__(self, texts: list[str]) -> tuple[np.ndarray, list[bool]]:
        """A unit vector for each text, and whether the text was too long to be read whole."""
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.most_tokens, return_tensors="pt"
        )
        inputs = oakum.to(tokens)
        states = self.model(**inputs).last_hidden_state.float()
        sums = (states * inputs["attention_mask"].unsqueeze(2)).sum(1)
        vectors = sums / sums.norm(dim=1, keepdim=True)
        return vectors.cpu().numpy(), [bool(each.overflowing) for each in tokens.encodings]


def read_lines(path: Path) -> Iterator[Line]:
    """Only a line feed ends a line, so the numbers are those of grep -n."""
    with path.open(encoding="utf-8-sig", newline="\n") as file:
        yield from enumerate(map(str.strip, file), start=1)


def digest_of(path: Path) -> str:
    """It reads every line, so a file that is not UTF-8 is refused now rather than in the night."""
    digest = hashlib.sha256()
    for _, line in read_lines(path):
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()


def embed_lines(embed: oakum.Service, lines: list[Line]) -> Iterator[Row]:
    if not lines:
        return
    try:
        vectors, were_cut = embed([text[:MOST_CHARACTERS] for _, text in lines])
    except oakum.Unavailable:  # No line is at fault.
        raise
    except Exception as error:
        if len(lines) == 1:
            yield lines[0][0], None, f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        else:
            yield from embed_lines(embed, lines[: len(lines) // 2])
            yield from embed_lines(embed, lines[len(lines) // 2 :])
        return
    for (number, text), vector, was_cut in zip(lines, vectors, were_cut, strict=True):
        is_whole = not was_cut and len(text) <= MOST_CHARACTERS
        yield number, vector.tobytes(), None if is_whole else "too long, so only its start was embedded"


def open_results(path: Path, job: str) -> sqlite3.Connection:
    results = sqlite3.connect(path)
    with results:
        results.execute("CREATE TABLE IF NOT EXISTS lines (number INTEGER PRIMARY KEY, vector, problem)")
        results.execute("CREATE TABLE IF NOT EXISTS job (name)")
        if not results.execute("SELECT 1 FROM lines").fetchone():
            results.execute("DELETE FROM job")
            results.execute("INSERT INTO job VALUES (?)", [job])
    if results.execute("SELECT name FROM job").fetchone() != (job,):
        sys.exit(f"{path} holds the vectors of another text or model. Choose another file.")
    return results


def embed_the_rest(embed: oakum.Service, text: Path, results: sqlite3.Connection, size: int) -> None:
    done = {number for (number,) in results.execute("SELECT number FROM lines WHERE vector NOT NULL")}
    lines = (line for line in read_lines(text) if line[0] not in done)
    while batch := list(itertools.islice(lines, size)):
        rows: list[Row] = [(number, None, EMPTY) for number, line in batch if not line]
        rows += embed_lines(embed, [(number, line) for number, line in batch if line])
        with results:  # A batch is saved whole or not at all.
            results.executemany("REPLACE INTO lines VALUES (?, ?, ?)", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("results", type=Path, help="an SQLite file to make or to continue")
    parser.add_argument("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    parser.add_argument("--batch", type=int, default=256, help="lines in a batch (default: 256)")
    parser.add_argument("--limit", help="the most GPU memory to use, such as 2GiB")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error(f"--batch must be 1 or more, not {options.batch}")

    load = functools.partial(Embedder, options.model)
    sample = (["A model that cannot embed anything should fail to load, rather than fail every line."],)
    try:
        job = f"{options.model} {digest_of(options.text)}"
        with (
            contextlib.closing(open_results(options.results, job)) as results,
            oakum.Service(
                load, split="texts", standby=1, timeout=600, limit=options.limit, warmup=sample
            ) as embed,
        ):
            embed_the_rest(embed, options.text, results, options.batch)
            health = embed.health()
            problems = results.execute("SELECT * FROM lines WHERE problem != ?", [EMPTY]).fetchall()
            counts = "SELECT count(*), count(vector), count(*) FILTER (WHERE problem = ?) FROM lines"
            total, embedded, empty = results.execute(counts, [EMPTY]).fetchone()
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to continue.", file=sys.stderr)
        return 130
    except UnicodeDecodeError as error:
        sys.exit(f"{options.text} is not in UTF-8 ({error.reason}). Save it as UTF-8.")
    except sqlite3.Error as error:
        sys.exit(f"Cannot keep the results in {options.results}: {error}")
    except (OSError, ValueError, oakum.Unavailable) as error:
        sys.exit(str(error))

    for number, _, problem in problems:
        print(f"Line {number}: {problem}")
    print(f"Embedded {embedded} of {total} lines. Empty lines: {empty}.")
    print(f"This run: {health.splits} splits, {health.faults} faults.")
    return int(embedded + empty < total)


if __name__ == "__main__":
    sys.exit(main())
