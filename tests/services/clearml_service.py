"""A ClearML server, as far as its client and its API's schema show how it works."""

import base64
import json
import re
from urllib.parse import unquote

from services.service import KEY, RemoteRun, Service, lines_of

# The client joins a text to the console lines before it.
TEXT = re.compile(r"^(\S+), step (\d+): (.*)", re.DOTALL | re.MULTILINE)
STATUSES = {"in_progress": "running", "completed": "finished", "stopped": "interrupted"}


def encoded(part):
    return base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")


CLAIMS = {"exp": 2**33, "api_version": "2.23", "identity": {"user": "u", "user_name": "me"}}
TOKEN = f"{encoded({'alg': 'HS256', 'typ': 'JWT'})}.{encoded(CLAIMS)}.c2lnbmVk"


class Clearml(Service):
    tracker = "clearml"

    def __init__(self):
        super().__init__()
        self.projects, self.tasks, self.events = {}, {}, {}

    def variables(self):
        hosts = {"CLEARML_API_HOST": self.url, "CLEARML_FILES_HOST": self.store.url}
        keys = {"CLEARML_API_ACCESS_KEY": KEY[:20], "CLEARML_API_SECRET_KEY": KEY}
        return hosts | keys | {"CLEARML_PROJECT": "trials"}

    def grant(self):
        return super().grant() | {"http": [self.url, self.store.url], "uploads": False}

    def carries_scalars(self, request):
        return request.path.endswith("events.add_batch")

    def is_heartbeat(self, request):
        return request.path.endswith("tasks.ping")

    def keep_file(self, request):
        self.stored |= request.parts
        return list(request.parts)

    def respond(self, request):
        action = request.path.rpartition("/")[2]
        if action == "events.add_batch":
            data = self.add_events(lines_of(request))
        else:
            data = self.act(action, request.json if request.body else {})
        endpoint = {"name": action, "requested_version": "2.23", "actual_version": "2.23"}
        meta = {"id": "1", "trx": "1", "endpoint": endpoint, "result_msg": "OK"}
        return {"meta": meta | {"result_code": 200, "result_subcode": 0}, "data": data}

    def add_events(self, events):
        """A later event takes the place of one with the same identity. Log lines have none."""
        for event in events:
            identity = [event.get(key) for key in ("task", "iter", "metric", "variant", "key")]
            self.events[len(self.events) if event["type"] == "log" else (*identity,)] = event
        return {"added": len(events), "errors": 0}

    def act(self, action, body):
        task = self.tasks.get(body.get("task"))
        match action.split("."):
            case "auth", "login":
                return {"token": TOKEN}
            case "projects", "get_all":
                names = [name for name in self.projects if re.search(body.get("name", ""), name)]
                return {"projects": [self.projects[name] for name in names]}
            case "projects", "get_by_id":
                return {"project": self.projects[body["project"].removeprefix("id-")]}
            case "projects", "create":
                self.projects[body["name"]] = {"id": f"id-{body['name']}", "name": body["name"]}
                return self.projects[body["name"]]
            case "tasks", "create":
                task = {"id": f"{len(self.tasks):032x}", "status": "created", "tags": []}
                task |= {"execution": {"artifacts": []}, "script": {}, "output": {}}
                self.tasks[task["id"]] = task | {"hyperparams": {}, "last_iteration": 0} | body
                return {"id": task["id"]}
            case "tasks", "get_by_id":
                return {"task": task}
            case "tasks", "get_all":
                found = [
                    own for own in self.tasks.values() if own["id"] in body.get("id", own["id"])
                ]
                return {
                    "tasks": [own for own in found if {*body.get("tags", [])} <= {*own["tags"]}]
                }
            case "tasks", "edit":
                task |= {key: body[key] for key in ("tags", "hyperparams") if key in body}
            case "tasks", "edit_hyper_params":
                for own in body["hyperparams"]:
                    task["hyperparams"].setdefault(own["section"], {})[own["name"]] = own
            case "tasks", "add_or_update_artifacts":
                task["execution"]["artifacts"] += body["artifacts"]
            case "tasks", "started":
                task["status"] = "in_progress"
            case "tasks", ("completed" | "stopped" | "failed" as status):
                if body.get("force") or task["status"] == "in_progress":
                    task["status"] = status
        return {"updated": 1, "fields": {}}

    def run_ids(self):
        return list(self.tasks)

    def run(self, run_id):
        task = self.tasks[run_id]
        tags = {tag for tag in task["tags"] if not tag.startswith("roundpen:")}
        run = RemoteRun(task["project"].removeprefix("id-"), task["name"], tags)
        run.status = STATUSES.get(task["status"], task["status"])
        run.config = {k: own["value"] for k, own in task["hyperparams"].get("General", {}).items()}
        for artifact in task["execution"]["artifacts"]:
            run.files[artifact["key"]] = self.file_at(artifact["uri"])
        for event in self.events.values():
            if event["task"] != run_id:
                continue
            chart, curve = event.get("metric"), event.get("variant")
            name = curve if chart == curve else f"{chart}/{curve}"
            if event["type"] == "training_stats_scalar":
                run.add_point(name, event["iter"], event["value"])
            elif event["type"] == "training_debug_image":
                run.images.append((name, event["iter"], self.file_at(event["url"])))
            elif text := TEXT.search(event.get("msg", "")):
                run.texts.append((text[1], int(text[2]), text[3]))
        return run

    def file_at(self, url):
        return self.stored[unquote(url.removeprefix(self.store.url))]
