from roundpen_sdk import At, Tracker, export, output, setting


@export
class Lines(Tracker):
    """Writes each scalar to OUT/plugins/NAME/scalars.txt."""

    prefix: str = setting("Only names that start with this are written", default="")

    def scalars(self, at: At, values: dict[str, float]) -> None:
        wanted = (name for name in values if name.startswith(self.prefix))
        lines = "".join(f"{at.step}\t{name}\t{values[name]}\n" for name in wanted)
        # A record may come again after a crash. Unlike `files.append`, this keeps one copy.
        output.append("scalars.txt", at, lines)

    def rewind(self, at: At, kept_seq: int) -> None:
        """The run resumed from a checkpoint, and will repeat the steps after it."""
        output.rewind(kept_seq)
