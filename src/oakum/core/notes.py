"""Notes on other people's errors."""


def add_note(error: BaseException, text: str) -> None:
    """Unlike the method, it works on a frozen error, and notes once an error that is raised many times."""
    notes = list(getattr(error, "__notes__", ()))
    if text not in notes:
        vars(error)["__notes__"] = [*notes, text]
