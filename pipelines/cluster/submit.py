"""Uploads a pipeline to a KFP server, and starts it there: once, or on a schedule."""

import hashlib
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import tenacity
from kfp_server_api import RecurringRunServiceApi

from melaflow import events
from melaflow.errors import Refusal
from melaflow.form import Settings
from melaflow.pipelines.cluster.cron import convert_to_kfp_cron
from melaflow.pipelines.cluster.server import TIMEOUT_SECONDS, Server
from melaflow.pipelines.compile import compile_pipeline
from melaflow.pipelines.placement import PIPELINE_ROOT
from melaflow.registry import runs
from melaflow.settings import refuse_promotion_by_image
from melaflow.store import open_store

EXPERIMENT = "melaflow"
POLL_SECONDS = 5.0
# How long `wait_for_run` retries after the server has stopped responding.
POLL_TIMEOUT_SECONDS = 300.0

_MAX_PARAMETER_BYTES = 10_000
_FINAL_STATES = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")


def upload_pipeline(server: Server, settings: Settings, image: str) -> tuple[str, str]:
    """The ids of the pipeline and of its version whose run form has `settings` as defaults.

    A version is named by its content hash, so the same one is never uploaded twice.
    """
    _validate_for_cluster(settings, image)
    name, client = settings.PIPELINE_NAME, server.client
    # run_name must be unique, so it can't be a default.
    compiled = compile_pipeline(settings.model_copy(update={"run_name": ""}), image).encode()
    version_name = f"{name}-{hashlib.sha256(compiled).hexdigest()[:12]}"
    with tempfile.TemporaryDirectory() as directory, server.translate_errors():
        pipeline_id = client.get_pipeline_id(name, server.namespace)
        if pipeline_id is None:
            # upload_pipeline would add a first version, without the content hash in its name.
            pipeline = {"name": name, "display_name": name, "namespace": server.namespace}
            pipeline_id = client.pipelines.pipeline_service_create_pipeline(pipeline).pipeline_id
        listed = client.list_pipeline_versions(pipeline_id, filter=_filter_by_name(version_name))
        if listed.pipeline_versions:
            return pipeline_id, listed.pipeline_versions[0].pipeline_version_id
        file = Path(directory, f"{name}.yaml")
        file.write_bytes(compiled)
        version = client.upload_pipeline_version(
            str(file), version_name, pipeline_id, description=f"Image {image}"
        )
        return pipeline_id, version.pipeline_version_id


def start_run(server: Server, settings: Settings, image: str) -> str:
    """Start a run, and return KFP's id of it."""
    request = _prepare_run(server, settings, image)
    name = settings.run_name or time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
    with server.translate_errors():
        return str(server.client.run_pipeline(job_name=name, **request).run_id)


def wait_for_run(server: Server, run_id: str) -> None:
    """Return when the run has succeeded, and refuse if it ends otherwise.

    kfp.Client's own wait never detects a cancelled run, and fails at the first connection error.
    """

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(Refusal),
        wait=tenacity.wait_fixed(POLL_SECONDS),
        stop=tenacity.stop_after_delay(POLL_TIMEOUT_SECONDS),
        reraise=True,
    )
    @server.translate_errors()
    def get_state() -> str | None:
        run = server.client.runs.run_service_get_run(run_id, _request_timeout=TIMEOUT_SECONDS)
        if run and run.state not in (None, "", "RUNTIME_STATE_UNSPECIFIED"):
            return str(run.state)
        if run and run.error:  # The server's reply for a run that it fails to convert.
            raise Refusal(f"KFP at {server.host} can't read the run: {run.error.message}")
        return None

    url, state = server.format_url(f"runs/details/{run_id}"), ""
    try:
        while state not in _FINAL_STATES:
            time.sleep(POLL_SECONDS if state else 0)
            previous, state = state, get_state() or state or "PENDING"
            if state != previous:
                events.emit_note(f"Run state: {state.lower()}")
    except Refusal as refusal:
        raise Refusal(f"{refusal}\nThe run itself may still be running: {url}") from None
    if state != "SUCCEEDED":
        raise Refusal(f"The run ended as {state}. The log of its last step has the cause: {url}")


def render_run_summary(settings: Settings) -> str:
    """The finished run's decision and aggregate metrics, as Markdown that names no case."""
    from melaflow.evaluation.records import Metrics
    from melaflow.report.dashboard import render_markdown
    from melaflow.report.tables import escape_markdown

    run = runs.resolve_run(open_store(settings.store), settings.run_name)
    decision = run.manifest.decision
    heading = escape_markdown(f"Run {run.name} - {decision.verdict if decision else 'published'}")
    reason = escape_markdown(decision.reason if decision else "promote was off.")
    metrics = render_markdown(run.read_record(Metrics, "metrics.json"))
    return f"## {heading}\n\n{reason}\n\n{metrics}"


def create_schedule(server: Server, settings: Settings, image: str, name: str, cron: str) -> str:
    """Make this the only recurring run called `name`, and return its id."""
    expression = convert_to_kfp_cron(cron)
    if settings.run_name:
        raise Refusal("Each scheduled run gets a name of its own. Leave run_name empty.")
    if settings.promote:
        refuse_promotion_by_image(settings.split_by)
    request = _prepare_run(server, settings, image)
    version_id, schedules = request["version_id"], _list_schedules(server, name)
    with server.translate_errors():
        same = (each for each in schedules if _is_same_schedule(each, version_id, expression))
        # KFP has no update call. Create before deleting, so that a failure keeps the old one.
        kept = next(same, None) or server.client.create_recurring_run(
            job_name=name, cron_expression=expression, no_catchup=True, max_concurrency=1, **request
        )
        for schedule in schedules:
            if schedule is not kept:
                _delete_schedule(server, schedule)
    return str(kept.recurring_run_id)


def delete_schedules(server: Server, name: str) -> int:
    """Delete the recurring runs called `name`, and return their count."""
    schedules = _list_schedules(server, name)
    with server.translate_errors():
        for each in schedules:
            _delete_schedule(server, each)
    return len(schedules)


def _delete_schedule(server: Server, schedule: Any) -> None:
    """kfp.Client's own call also deletes a run in progress, which the UI then shows as running."""
    RecurringRunServiceApi(
        server.client.runs.api_client
    ).recurring_run_service_delete_recurring_run(
        schedule.recurring_run_id, propagation_policy="ORPHAN"
    )


def _list_schedules(server: Server, name: str) -> list[Any]:
    with server.translate_errors():
        listed = server.client.list_recurring_runs(
            page_size=100, namespace=server.namespace, filter=_filter_by_name(name)
        )
    return listed.recurring_runs or []


def _is_same_schedule(recurring: Any, version_id: str, expression: str) -> bool:
    cron = recurring.trigger and recurring.trigger.cron_schedule
    version = recurring.pipeline_version_reference
    return bool(
        recurring.status == "ENABLED"
        and (recurring.runtime_config and recurring.runtime_config.pipeline_root == PIPELINE_ROOT)
        and (cron and cron.cron == expression)
        and (version and version.pipeline_version_id == version_id)
    )


def _prepare_run(server: Server, settings: Settings, image: str) -> dict[str, Any]:
    """Upload the pipeline, and return the request common to a run and a recurring run."""
    pipeline_id, version_id = upload_pipeline(server, settings, image)
    with server.translate_errors():
        experiment = server.client.create_experiment(EXPERIMENT, namespace=server.namespace)
    return {
        "experiment_id": experiment.experiment_id,
        "pipeline_id": pipeline_id,
        "version_id": version_id,
        # KFP's API server ignores the compiled root. Only its UI copies that into a request.
        "pipeline_root": PIPELINE_ROOT,
        # Though they equal the defaults: the UI's compare page shows only those that were sent.
        "params": settings.dump_parameters(),
    }


def _filter_by_name(name: str) -> str:
    match = {"key": "display_name", "operation": "EQUALS", "stringValue": name}
    return json.dumps({"predicates": [match]})


def _validate_for_cluster(settings: Settings, image: str) -> None:
    problems = []
    if not re.fullmatch(r"\S+@sha256:[0-9a-f]{64}", image):
        problems.append(
            f"--image {image}: name it by digest, as NAME@sha256:..., which `docker push` prints. "
            "Behind a tag, nodes may hold different code, and KFP's cache can't tell."
        )
    parameters = settings.dump_form()
    for name in ("store", "data", "masks", "external_data", "corrections"):
        value = parameters.get(name) or []
        problems += [
            f"{name}={location!r}: a cluster can't read local files. Give an s3:// URI"
            + ("." if name == "store" else ", after uploading to it with `melaflow push`.")
            for location in (value if isinstance(value, list) else [value])
            if not location.startswith("s3://")
        ]
    if len(json.dumps(parameters)) > _MAX_PARAMETER_BYTES:
        problems.append(
            f"KFP takes at most {_MAX_PARAMETER_BYTES:,} bytes of settings. Name a directory "
            "instead of its files, or move label_map into a corrections table."
        )
    if problems:
        raise Refusal("\n".join(problems))
