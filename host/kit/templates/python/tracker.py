from roundpen_sdk import At, Tracker, export, files, setting


@export
class Lines(Tracker):
    """Writes each scalar to OUT/plugins/NAME/scalars.txt."""

    prefix: str = setting("Only names that start with this are written", default="")

    def scalars(self, at: At, values: dict[str, float]) -> None:
        wanted = (name for name in values if name.startswith(self.prefix))
        files.append("scalars.txt", "".join(f"{at.step}\t{n}\t{values[n]}\n" for n in wanted))
