"""Gathers the ways in which the graphs differ from the model, for `export` to warn of."""

from roundpen._source import Line

TRAINS_IN_PYTHON = "The model trains as it is under roundpen.Trainer."


def with_lines(text: str, *lines: Line | str | None) -> str:
    """A message with the lines of code that it is about below it."""
    return "\n  ".join([text, *(str(line) for line in lines if line)])


class Caveats:
    """Each message once, in the order of finding."""

    def __init__(self) -> None:
        self.messages: dict[str, None] = {}
        self.explain_differences = False
        """Whether a message already says why the graph's results are not the model's."""

    def add(self, text: str, *lines: Line | str | None, changes_results: bool = False) -> None:
        """Notes something that a graph cannot hold. `text` says what, and what to write instead."""
        self.messages[with_lines(f"{text}. {TRAINS_IN_PYTHON}", *lines)] = None
        self.explain_differences |= changes_results

    def add_plain(self, text: str, *lines: Line | str | None) -> None:
        """Notes something that training in Python would not mend."""
        self.messages[with_lines(text, *lines)] = None
