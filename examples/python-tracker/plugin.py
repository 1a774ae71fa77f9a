from roundpen_sdk import At, Run, Tracker, export, http, setting, system


@export
class Webhook(Tracker):
    """Posts scalars to a server, a batch at a time."""

    url: str = setting("The server")

    needs = {"http": ["the origin of url"], "env": ["WEBHOOK_TOKEN"]}
    example = {"url": "https://example.org"}

    def configure(self) -> None:
        system.require_http(self.url)
        token = system.env("WEBHOOK_TOKEN")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.pending: list[dict[str, object]] = []

    def start(self, run: Run) -> None:
        self.address = f"{self.url.rstrip('/')}/runs/{run.id}"

    def add(self, at: At, **content: object) -> None:
        self.pending.append({"seq": at.seq, "step": at.step, **content})

    def scalars(self, at: At, values: dict[str, float]) -> None:
        self.add(at, values=values)

    def rewind(self, at: At, kept_seq: int) -> None:
        self.add(at, drop_after_seq=kept_seq)

    def finish(self, at: At, status: str) -> None:
        self.add(at, status=status)

    def flush(self) -> None:
        # After a failure the same records come again, so none is kept here.
        batch, self.pending = self.pending, []
        if batch:
            http.post(self.address, headers=self.headers, json=batch).require_success()
