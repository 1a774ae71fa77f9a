from roundpen_sdk import At, Run, Tracker, export, http, output, setting, system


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
        self.batch = output.Batch()

    def start(self, run: Run) -> None:
        self.address = f"{self.url.rstrip('/')}/runs/{output.run_key(run)}"

    def scalars(self, at: At, values: dict[str, float]) -> None:
        self.batch.add(at, values=values)

    def rewind(self, at: At, kept_seq: int) -> None:
        self.batch.add(at, drop_after_seq=kept_seq)

    def finish(self, at: At, status: str) -> None:
        self.batch.add(at, status=status)

    def flush(self) -> None:
        if records := self.batch.take():
            http.post(self.address, headers=self.headers, json=records).require_success()
