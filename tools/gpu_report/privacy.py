"""Takes what identifies a user or a machine, and any secrets, out of a report."""

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH|PROXY", re.IGNORECASE)
# A shorter value, such as "1" or "true", is a switch, and replacing it would garble the text.
_SHORTEST_SECRET = 6
# The report's fields that hold other programs' output. Its names and statuses must stay as they are.
_FREE_TEXT = {"detail", "output", "doctor", "torch"}


class Redactor:
    def __init__(self, folders: dict[Path, str]) -> None:
        """`folders` has a placeholder for each folder that is known to appear."""
        known = {Path(sys.base_prefix): "<python>", Path(sys.prefix): "<python>"}
        known |= {Path(os.path.expanduser("~")): "<home>", **folders}
        # Folders such as /usr say nothing about anyone.
        names = {str(f): name for f, name in known.items() if f not in (Path("/"), Path("/usr"))}
        names[socket.gethostname()] = "<host>"
        # An account need not have a name, as in many containers.
        with suppress(KeyError, OSError):
            names[getpass.getuser()] = "<user>"
        for common in ["", "root", "localhost"]:
            names.pop(common, None)
        self.secrets = [
            value
            for name, value in os.environ.items()
            if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET
        ]
        self.placeholders = names
        # The longest first, so that a folder wins over its parent.
        self.pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    def text(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "<secret>")
        whole_name = rf"(?<![A-Za-z0-9<])({self.pattern})(?![A-Za-z0-9])"
        return re.sub(whole_name, lambda found: self.placeholders[found[0]], text)

    def report(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: self.text(inner) if key in _FREE_TEXT else self.report(inner)
            for key, inner in value.items()
        }
