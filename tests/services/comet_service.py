"""Comet, as far as its client shows how it works."""

import json

from services.service import KEY, RemoteRun, Service

# What the client logs unasked.
AUTOMATIC = ("run_arg_", "curr_step", "curr_epoch", "process duration")


class Comet(Service):
    tracker = "comet"

    def __init__(self):
        super().__init__()
        self.experiments, self.assets = {}, set()

    def variables(self):
        own = {"COMET_URL_OVERRIDE": f"{self.url}/clientlib/", "COMET_API_KEY": KEY}
        return own | {"COMET_PROJECT_NAME": "trials", "COMET_START_EXPERIMENT_TAGS": "a,b"}

    def carries_scalars(self, request):
        return request.path.endswith("experiment/metric")

    def is_heartbeat(self, request):
        return request.path.endswith("status-report/update") and request.json["is_alive"]

    def respond(self, request):
        call = request.path.removeprefix("/clientlib/").removeprefix("/api/rest/v2/write/")
        if call == "isAlive/ver":
            return {"version": "4.0.0", "msg": "Healthy Server"}
        if call.endswith("/upload"):
            return self.upload(self.experiments[request.query["experimentId"]], request)
        body = request.json if request.body else {}
        if not (key := body.get("experimentKey") or body.get("previousExperiment")):
            return {}
        run = self.experiments.setdefault(key, RemoteRun())
        match call:
            case "logger/add/run" | "logger/get/run":
                run.project, run.status = body.get("projectName") or run.project, "running"
                return {"runId": "r", "project_id": "p", "focusUrl": f"{self.url}/me/trials/"}
            case "experiment/log-other" if body["key"] == "Name":
                run.name = body["value"]
            case "tags/add-tags-to-experiment":
                run.tags.update(body["addedTags"])
            case "batch/logger/experiment/parameter":
                given = {own["parameterName"]: own["parameterValue"] for own in body["values"]}
                run.config |= {k: v for k, v in given.items() if not k.startswith(AUTOMATIC)}
            case "batch/logger/experiment/metric":
                for own in body["values"]:
                    if not own["metricName"].startswith(AUTOMATIC):
                        run.add_point(own["metricName"], own["step"], own["metricValue"])
            case "experiment/update-status":
                run.status = "failed" if body["hasCrashed"] else "running"
            case "status-report/update":
                if run.status != "failed":
                    run.status = "running" if body["is_alive"] else "finished"
                return {"is_alive_beat_duration_millis": 1000, "gpu_monitor_interval_millis": 60000}
        return {}

    def upload(self, run, request):
        query, parts = request.query, request.parts
        if (asset := query.get("assetId") or query["imageId"]) not in self.assets:
            self.assets.add(asset)
            if "figName" in query:
                run.images.append((query["figName"], int(query["step"]), parts["file"]))
            elif query.get("type") == "text-sample":
                name = json.loads(parts["metadata"])["name"]
                run.texts.append((name, int(query["step"]), parts["file"].decode()))
            else:
                run.files[query["fileName"]] = parts["file"]
        return {}

    def run_ids(self):
        return list(self.experiments)

    def run(self, run_id):
        return self.experiments[run_id]
