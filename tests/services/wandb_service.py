"""Weights & Biases, as far as its client shows how it works."""

import json
import re
from dataclasses import dataclass, field

from services.service import KEY, RemoteRun, Service


@dataclass
class Bucket:
    fields: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    summary: str = "{}"
    exit_code: int | None = None
    uploaded: set = field(default_factory=set)


class Wandb(Service):
    tracker = "wandb"
    # Rewinding is in beta, and not every account has it.
    can_rewind = True

    def __init__(self):
        super().__init__()
        self.buckets = {}

    def variables(self):
        own = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY, "WANDB_MODE": "online"}
        return own | {"WANDB_PROJECT": "trials", "WANDB_TAGS": "a,b"}

    def carries_scalars(self, request):
        return request.path.endswith("file_stream") and int(request.headers["content-length"]) > 99

    def is_heartbeat(self, request):
        return request.path.endswith("file_stream") and request.json == {}

    def route(self, request):
        if request.path == "/graphql":
            return "graphql", re.search(r"\{\s*(\w+)", request.json["query"])[1]
        return request.method, re.sub("[0-9a-f]{32}", "RUN", request.path)

    def respond(self, request):
        if request.path != "/graphql":
            return self.stream(self.buckets[request.path.split("/")[-2]], request.json)
        given = {k: v for k, v in (request.json.get("variables") or {}).items() if v is not None}
        project = {"id": "p", "name": given.get("project"), "entity": {"id": "e", "name": "me"}}
        match root := self.route(request)[1]:
            case "viewer":
                data = {"id": "u", "entity": "me", "username": "me", "flags": "{}"}
            case "upsertBucket":
                self.buckets.setdefault(given["name"], Bucket()).fields |= given
                data = {"bucket": {"id": "b", "name": given["name"], "project": project}}
            case "model":
                data = project | {"bucket": self.resume_status(given["name"])}
            case "createRunFiles":
                urls = {name: self.signed(f"/{given['run']}/{name}") for name in given["files"]}
                files = [{"name": name, "uploadUrl": url} for name, url in urls.items()]
                data = {"runID": "b", "uploadHeaders": ["X-Store:yes"], "files": files}
            case "rewindRun" if self.can_rewind:
                lines = self.buckets[given["runName"]].lines
                lines[:] = [x for x in lines if json.loads(x)["_step"] <= given["metricValue"]]
                data = {"rewoundRun": {"historyLineCount": len(lines)}}
            case "rewindRun":
                return {"data": None, "errors": [{"message": "rewind is not enabled"}]}
            case _:
                return {"data": {}}
        return {"data": {root: data}}

    def resume_status(self, name):
        if bucket := self.buckets.get(name):
            config = bucket.fields["config"]
            return {
                "id": "b",
                "name": name,
                "config": config,
                "summaryMetrics": bucket.summary,
                "historyLineCount": len(bucket.lines),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps(bucket.lines[-1:]),
                "eventsTail": "[]",
                "wandbConfig": json.dumps(json.loads(config)["_wandb"]["value"]),
            }

    def stream(self, bucket, body):
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            offset, lines = history["offset"], history["content"]
            assert offset <= len(bucket.lines)
            bucket.lines[offset : offset + len(lines)] = lines
        if summary := files.get("wandb-summary.json"):
            [bucket.summary] = summary["content"]
        bucket.uploaded.update(body.get("uploaded", []))
        bucket.exit_code = body["exitcode"] if body.get("complete") else None
        return {}

    def run_ids(self):
        return list(self.buckets)

    def run(self, run_id):
        bucket = self.buckets[run_id]
        fields, config = bucket.fields, json.loads(bucket.fields["config"])
        run = RemoteRun(fields["project"], fields["displayName"], set(fields.get("tags", [])))
        run.config = {key: own["value"] for key, own in config.items() if key != "_wandb"}
        run.status = {None: "running", 0: "finished", 1: "failed", 255: "interrupted"}[
            bucket.exit_code
        ]
        rows = [json.loads(line) for line in bucket.lines]
        indices = [row["_step"] for row in rows]
        assert indices == sorted(set(indices))
        files = {name: self.stored[f"/{run_id}/{name}"] for name in bucket.uploaded}
        for row in rows:
            step = row.pop("trainer/global_step")
            for name, value in row.items():
                if isinstance(value, str):
                    run.texts.append((name, step, value))
                elif isinstance(value, dict) and value["_type"] == "image-file":
                    run.images.append((name, step, files.get(value["path"])))
                elif not isinstance(value, dict) and not name.startswith("_"):
                    run.add_point(name, step, value)
        run.files = {name: content for name, content in files.items() if name.startswith("plots/")}
        return run
