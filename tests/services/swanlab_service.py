"""SwanLab, as far as its client shows how it works."""

import re

from services.service import KEY, RemoteRun, Service

STATUSES = {"FINISHED": "finished", "CRASHED": "failed", "ABORTED": "interrupted"}


class Swanlab(Service):
    tracker = "swanlab"
    # Projects without a version are older, and declare their series in another way.
    project_version = 1

    def __init__(self):
        super().__init__()
        self.projects, self.experiments, self.series = set(), {}, {}

    def variables(self):
        own = {"SWANLAB_API_HOST": self.url, "SWANLAB_API_KEY": KEY}
        return own | {"SWANLAB_PROJ_NAME": "trials", "SWANLAB_TAGS": "a,b"}

    def carries_scalars(self, request):
        return request.path.endswith("house/metrics")

    def is_heartbeat(self, request):
        return request.path.endswith("heartbeat")

    def route(self, request):
        return request.method, re.sub("e-[0-9a-f]{32}", "RUN", request.path)

    def respond(self, request):
        body = request.json if request.body else {}
        match request.path.split("/")[2:]:
            case "login", "api_key":
                expiry = "2999-01-01T00:00:00.000Z"
                return {"sid": "session", "expiredAt": expiry, "userInfo": {"username": "me"}}
            case "projects", _:
                self.projects.add(body["name"])
            case "project", user, name:
                project = {"cuid": "p", "name": name, "path": f"/{user}/{name}"}
                project |= {"group": {"username": user}, "_count": {"experiments": 0}}
                project |= {"visibility": "PRIVATE", "version": self.project_version}
                return project if name in self.projects else (404, {})
            case "project", _, project, "experiment":
                return self.open(project, body)
            case "project", _, _, "runs", run_id, "profile" if "config" in body:
                config = {key: own["value"] for key, own in body["config"].items()}
                self.experiments[run_id].config = config
            case "project", _, _, "runs", run_id, "state":
                self.experiments[run_id].status = STATUSES[body["state"]]
            case "project", _, _, "runs", _:
                return {"profile": {}}
            case ("projects", _, _, "series") | ("experiment", _, "columns"):
                declared = body["series"] if self.project_version else body
                self.series |= {own["key"]: own for own in declared}
            case "resources", "presigned", "put":
                return {
                    "urls": [self.signed(f"/{body['experimentId']}/{p}") for p in body["paths"]]
                }
            case "house", "metrics":
                self.add_points(body)
            case "house", "metrics", "summaries", _, run_id:
                run = self.experiments[run_id]
                scalars = [{"key": k, "step": max(points)[0]} for k, points in run.scalars.items()]
                media = [{"key": key, "step": step} for key, step, _ in run.texts + run.images]
                return {"scalar": scalars, "media": media, "log": None}
        return {}

    def open(self, project, body):
        run_id, tags = f"e-{body['cuid']}", {label["name"] for label in body.get("labels", [])}
        status = 200 if run_id in self.experiments else 201
        run = self.experiments.setdefault(run_id, RemoteRun(project, body["name"], tags))
        run.status = "running"
        return status, {"cuid": run_id, "name": run.name, "createdAt": body["createdAt"]}

    def add_points(self, body):
        run_id = body["experimentId"]
        run = self.experiments[run_id]
        for point in body["metrics"] if body["type"] in ("scalar", "media") else []:
            key, step, data = point["key"], point["index"], point["data"]
            match self.series[key]["type"]:
                case "FLOAT":
                    run.add_point(key, step, data)
                case "TEXT":
                    run.texts.append((key, step, self.stored[f"/{run_id}/{data[0]}"].decode()))
                case "IMAGE":
                    run.images.append((key, step, self.stored[f"/{run_id}/{data[0]}"]))

    def run_ids(self):
        return list(self.experiments)

    def run(self, run_id):
        return self.experiments[run_id]
