"""Logs one attempt at a run with a vendor's own client: `clients.py SERVICE ATTEMPT.json`.

An attempt has the run's `id`, whether it is to `resume`, and `records` as a journal has them.
"""

import faulthandler
import json
import os
import sys
from pathlib import Path


def wandb(attempt):
    import wandb

    resume = "must" if attempt["resume"] else None
    run = wandb.init(
        id=attempt["id"],
        name="sample",
        resume=resume,
        settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True),
    )
    run.define_metric("trainer/global_step")
    run.define_metric("*", step_metric="trainer/global_step")
    for record in attempt["records"]:
        step, row = record["step"], None
        match record["kind"]:
            case "config":
                run.config.update(record["values"])
            case "scalars":
                row = scalars(record)
            case "text":
                row = {record["name"]: record["text"]}
            case "image":
                row = {record["name"]: wandb.Image(record["file"])}
            case "finish":
                run.finish(exit_code=int(record["status"] == "failed"))
        if row:
            run.log({**row, "trainer/global_step": step}, step=step)


def comet(attempt):
    import comet_ml

    quiet = ["log_code", "log_graph", "log_env_details", "log_git_metadata", "log_git_patch"]
    config = comet_ml.ExperimentConfig(
        name="sample", auto_output_logging=False, **dict.fromkeys(quiet, False)
    )
    run = comet_ml.start(experiment_key=attempt["id"], experiment_config=config)
    for record in attempt["records"]:
        step = record["step"]
        match record["kind"]:
            case "config":
                run.log_parameters(record["values"], step=step)
            case "scalars":
                run.log_metrics(scalars(record), step=step, epoch=record["epoch"])
            case "text":
                run.log_text(record["text"], step=step, metadata={"name": record["name"]})
            case "image":
                run.log_image(record["file"], name=record["name"], step=step)
            case "artifact":
                run.log_asset(record["file"], file_name=record["name"], step=step)
            case "finish":
                if record["status"] == "failed":
                    run._report_experiment_error("failed", has_crashed=True)
                run.end()


def clearml(attempt):
    # Otherwise it reports from a fork of a process that has threads.
    Path("clearml.conf").write_text("sdk.development.report_use_subprocess: false\n")
    os.environ["CLEARML_CONFIG_FILE"] = "clearml.conf"
    from clearml import Task

    task = Task.init(
        project_name="trials",
        task_name="sample",
        tags=["a", "b"],
        reuse_last_task_id=attempt["remote_id"] if attempt["resume"] else False,
        continue_last_task=0 if attempt["resume"] else False,
        auto_connect_arg_parser=False,
        auto_connect_frameworks={"detect_repository": False},
        auto_resource_monitoring=False,
        auto_connect_streams=False,
    )
    logger = task.get_logger()
    for record in attempt["records"]:
        step = record["step"]
        match record["kind"]:
            case "config":
                task.connect(record["values"])
            case "scalars":
                for name, value in scalars(record).items():
                    logger.report_scalar(*chart_and_curve(name), value, step)
            case "text":
                text = f"{record['name']}, step {step}: {record['text']}"
                logger.report_text(text, print_console=False)
            case "image":
                chart, curve = chart_and_curve(record["name"])
                logger.report_image(chart, curve, step, local_path=record["file"])
            case "artifact":
                task.upload_artifact(record["name"], record["file"], wait_on_upload=True)
            case "finish":
                task.flush(wait_for_uploads=True)
                task.close()
                if record["status"] == "failed":
                    task.mark_failed(force=True)


def chart_and_curve(name):
    chart, _, curve = name.rpartition("/")
    return chart or name, curve


def swanlab(attempt):
    import swanlab

    probe = ["hardware", "runtime", "requirements", "git", "swanlab", "monitor"]
    settings = swanlab.Settings(
        interactive=False, probe=dict.fromkeys(probe, False), terminal={"proxy_type": "none"}
    )
    run = swanlab.init(id=attempt["id"], name="sample", resume="allow", settings=settings)
    for record in attempt["records"]:
        step = record["step"]
        match record["kind"]:
            case "config":
                run.config.update(record["values"])
            case "scalars":
                run.log(scalars(record), step=step)
            case "text":
                run.log({record["name"]: swanlab.Text(record["text"])}, step=step)
            case "image":
                run.log({record["name"]: swanlab.Image(record["file"])}, step=step)
            case "finish":
                failed = record["status"] == "failed"
                run.finish(*(["crashed", "failed"] if failed else []))


def scalars(record):
    return {name: float(value) for name, value in record["values"].items()}


if __name__ == "__main__":
    # A client that hangs says where.
    faulthandler.dump_traceback_later(150, exit=True)
    globals()[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))
