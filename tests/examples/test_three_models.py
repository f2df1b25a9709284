import pathlib
import re

import pytest

from support import run_python

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "three_models.py")


def answers(*arguments, **machine):
    """Each model's two rounds must agree. Also returns who was ever off the card."""
    output = run_python([EXAMPLE, *arguments], timeout=280, **machine).stdout
    print(output)
    rows = re.findall(r"^(\w+): (.*) \(\S+ s; off the card: (.*)\)$", output, re.MULTILINE)
    assert [row[:2] for row in rows[:3]] == [row[:2] for row in rows[3:]]
    return {name: answer for name, answer, _ in rows}, {row[2] for row in rows}


def test_the_real_models_answer_on_the_cpu():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("openai/whisper-tiny", "config.json")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("needs the Hugging Face hub")
    found, away = answers(env={"OMP_NUM_THREADS": "1"})
    assert ("cat" in found["photo"], found["text"], len(found), away) == (True, "POSITIVE", 3, {"none"})


@pytest.mark.gpu
@pytest.mark.whole_card
def test_they_take_turns_on_a_card_that_is_too_small():
    found, away = answers("--random-weights", real=True)
    assert (len(found), away != {"none"}) == (3, True)


def test_speech_in_another_form_is_refused(tmp_path):
    (tmp_path / "speech.wav").write_text("not sound")
    done = run_python([EXAMPLE, "--speech", str(tmp_path / "speech.wav")], check=False)
    assert (done.returncode, "RIFF" in done.stderr) == (2, True)
