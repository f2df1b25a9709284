"""Embeds every line of a text file, unattended. Run it again after Ctrl-C or a crash, and it continues.

Each line is a request, and the service runs them in batches. Only a line that raises, faults or hangs goes
without a vector, and the next run tries it again.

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
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import oakum

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: Far more than a model reads. Tokenizing all of a huge line would take minutes.
MOST_CHARACTERS = 100_000
EMPTY = "empty"
#: A line counts towards --batch once for each so many characters, since a long one pads all the others.
SHORT_LINE = 512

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

    def __call__(self, texts: list[str]) -> dict[str, Any]:
        """A unit vector for each text, and whether the text was too long to be read whole."""
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.most_tokens, return_tensors="pt"
        )
        inputs = oakum.to(tokens)
        states = self.model(**inputs).last_hidden_state.float()
        sums = (states * inputs["attention_mask"].unsqueeze(2)).sum(1)
        vectors = sums / sums.norm(dim=1, keepdim=True)
        return {
            "vector": vectors.cpu().numpy(),
            "was_cut": [bool(each.overflowing) for each in tokens.encodings],
        }


def load(source: str, batch: int, device: oakum.Device) -> Callable[[str], Any]:
    return oakum.batched(
        Embedder(source, device), max_size=batch, size=lambda text: 1 + len(text) // SHORT_LINE
    )


def read_lines(path: Path) -> Iterator[Line]:
    with path.open(encoding="utf-8-sig") as file:
        yield from enumerate(map(str.strip, file), start=1)


def digest_of(path: Path) -> str:
    """It reads every line, so a file that is not UTF-8 is refused now rather than in the night."""
    digest = hashlib.sha256()
    for _, line in read_lines(path):
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()


def embed_lines(embed: oakum.Service, lines: Iterator[Line]) -> Generator[Row, None, None]:
    """`map` reads ahead, so that batches stay full."""
    lines, ahead = itertools.tee(lines)
    answers = embed.map((text[:MOST_CHARACTERS] for _, text in ahead if text), return_exceptions=True)
    for number, text in lines:
        if not text:
            yield number, None, EMPTY
        elif isinstance(answer := next(answers), Exception):
            yield number, None, f"{type(answer).__name__}: {str(answer).strip()}".splitlines()[0]
        else:
            is_whole = not answer["was_cut"] and len(text) <= MOST_CHARACTERS
            yield (
                number,
                answer["vector"].tobytes(),
                None if is_whole else "too long, so only its start was embedded",
            )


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
    with contextlib.closing(
        embed_lines(embed, (line for line in read_lines(text) if line[0] not in done))
    ) as rows:
        while some := list(itertools.islice(rows, size)):
            with results:
                results.executemany("REPLACE INTO lines VALUES (?, ?, ?)", some)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("results", type=Path, help="an SQLite file to make or to continue")
    parser.add_argument("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    parser.add_argument("--batch", type=int, default=256, help="short lines in a batch (default: 256)")
    parser.add_argument("--limit", help="the most GPU memory to use, such as 2GiB")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error(f"--batch must be 1 or more, not {options.batch}")

    loader = functools.partial(load, options.model, options.batch)
    sample = ("A model that cannot embed anything should fail to load, rather than fail every line.",)
    try:
        job = f"{options.model} {digest_of(options.text)}"
        with (
            contextlib.closing(open_results(options.results, job)) as results,
            oakum.Service(loader, standby=1, timeout=600, limit=options.limit, warmup=sample) as embed,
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
    print(f"This run: {health.batches} batches, {health.splits} splits, {health.faults} faults.")
    return int(embedded + empty < total)


if __name__ == "__main__":
    sys.exit(main())
