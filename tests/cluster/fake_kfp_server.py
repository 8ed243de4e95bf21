"""A loopback fake of KFP's REST API, with the rules of its server that a client can violate."""

import email
import json
import re
import threading
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import kfp_server_api
from typer.testing import CliRunner

from melaflow.cli.app import app

IMAGE = f"registry.example/melaflow@sha256:{'0' * 64}"

_MODELS = {
    "pipelines": kfp_server_api.V2beta1Pipeline,
    "pipeline_versions": kfp_server_api.V2beta1PipelineVersion,
    "experiments": kfp_server_api.V2beta1Experiment,
    "runs": kfp_server_api.V2beta1Run,
    "recurringruns": kfp_server_api.V2beta1RecurringRun,
}
_IDS = {kind: f"{kind[:-1]}_id" for kind in _MODELS} | {"recurringruns": "recurring_run_id"}


class FakeKfpServer:
    """`states` are a run's states, one for each poll.

    None omits the state, a number is an HTTP error status, and a function returns the whole reply.
    """

    def __init__(self):
        self.health = {"tag_name": "2.17.0", "multi_user": False}
        self.token = None
        self.states = ["SUCCEEDED"]
        self.failing_request = None
        self.stored = defaultdict(list)
        self.requests = []
        fake = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = fake._handle_request(self.command, self.path, self.headers, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_GET = do_POST = do_DELETE = handle_any

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def run_command(self, command, *arguments, env=None):
        """Run a command against this server."""
        host = [] if "--host" in arguments else ["--host", self.host]
        arguments = [command, *host, *map(str, arguments)]
        env = {"MELAFLOW_IMAGE": IMAGE} | (env or {})
        return CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _handle_request(self, method, address, headers, body):
        path = urlsplit(address).path.removeprefix("/apis/v2beta1/")
        query = dict(parse_qsl(urlsplit(address).query))
        self.requests.append((method, path))
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"message": "Unauthenticated"}
        if (method, path) == self.failing_request:
            return 400, {"message": "the quota is used up"}
        if path == "healthz":
            return 200, self.health
        if path == "pipelines/upload_version":
            head = f"Content-Type: {headers['Content-Type']}\n\n".encode()
            (file,) = email.message_from_bytes(head + body).get_payload()
            version = {"display_name": query["name"], "pipeline_id": query["pipelineid"]}
            status, version = self._create_item("pipeline_versions", version)
            version["yaml"] = file.get_payload(decode=True).decode()
            return status, version
        if match := re.fullmatch("pipelines/(.+)/versions", path):
            return self._list_items("pipeline_versions", query, pipeline_id=match[1])
        kind, _, identifier = path.partition("/")
        if kind not in _MODELS:
            return 404, {"message": "Not Found"}
        if method == "POST":
            return self._create_item(kind, json.loads(body))
        if not identifier:
            return self._list_items(kind, query, namespace=query.get("namespace"))
        (item,) = (each for each in self.stored[kind] if each[_IDS[kind]] == identifier)
        if method == "DELETE":
            if query.get("propagation_policy") != "ORPHAN":  # Kubernetes deletes what it owns.
                owner_id = item[_IDS[kind]]
                runs = self.stored["runs"]
                runs[:] = [run for run in runs if run.get("recurring_run_id") != owner_id]
            self.stored[kind].remove(item)
            return 200, {}
        state = self.states.pop(0) if len(self.states) > 1 else self.states[0]
        if isinstance(state, int):
            return state, {}
        if callable(state):
            return 200, state()
        return 200, item | ({"state": state} if state else {})

    def _create_item(self, kind, item):
        if unknown := set(item) - set(_MODELS[kind].attribute_map.values()):
            return 400, {"message": f"unknown fields {unknown}"}
        if kind in ("runs", "recurringruns"):
            (experiment,) = (
                each
                for each in self.stored["experiments"]
                if each["experiment_id"] == item["experiment_id"]
            )
            item |= {"namespace": experiment["namespace"], "status": "ENABLED"}
        elif any(item.items() <= each.items() for each in self.stored[kind]):
            return 409, {"message": "Already exist error"}
        item[_IDS[kind]] = str(uuid.uuid4())
        self.stored[kind].append(item)
        return 200, item

    def _list_items(self, kind, query, **expected):
        for predicate in json.loads(query["filter"])["predicates"]:
            assert predicate["operation"] in ("EQUALS", 1)
            expected[predicate["key"]] = predicate["stringValue"]
        matches = [each for each in self.stored[kind] if expected.items() <= each.items()]
        # The server leaves an empty list out.
        return 200, {
            "recurringRuns" if kind == "recurringruns" else kind: matches
        } if matches else {}
