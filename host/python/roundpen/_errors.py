"""What `export` raises and warns of."""


class ExportError(ValueError):
    """The model or the example batch cannot be exported; the message says what to change."""


class ExportWarning(UserWarning):
    """The exported model may not behave as the Python one does."""
