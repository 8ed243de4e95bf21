"""The HTTP routes, with their authentication, limits and metrics."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import pandas as pd
import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import melaflow
from melaflow.serving import protocol
from melaflow.serving.batching import RequestBatcher
from melaflow.serving.request_body import read_body
from melaflow.serving.served_model import ServedModel, logger

POLL_SECONDS = 2.0
_MODEL_PATH = f"/v2/models/{protocol.MODEL_NAME}"
# Further requests wait with their bodies unread, which bounds the memory.
_MAX_OPEN_REQUESTS = 32
_CLIENT_CLOSED_REQUEST = 499  # nginx's status, which only the metrics show

Endpoint = Callable[[Request], Awaitable[Response]]


class _Metrics:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        options: dict[str, Any] = {"namespace": "melaflow", "registry": self.registry}
        self.requests = prometheus.Counter("requests", "Inference requests.", ["status"], **options)
        self.seconds = prometheus.Histogram("request_seconds", "Inference latency.", **options)
        labels = ["run", "flagged", "unfamiliar"]
        self.images = prometheus.Counter("images", "Scored images.", labels, **options)
        self.batches = prometheus.Counter("batches", "Scored batches.", **options)
        self.stale = prometheus.Gauge("model_stale", "1 while the store is unreadable.", **options)


def create_app(served: ServedModel, token: str) -> Starlette:
    """With a `token`, every route but the health checks requires it."""
    metrics, open_requests = _Metrics(), asyncio.Semaphore(_MAX_OPEN_REQUESTS)
    metrics.stale.set_function(lambda: bool(served.stale_cause))

    def predict_batch(images: list[Any]) -> pd.DataFrame:
        scores = served.model.predict(images)
        metrics.batches.inc()
        for run, *flags in scores[["run", "flagged", "unfamiliar"]].dropna().to_numpy():
            metrics.images.labels(run, *(str(flag).lower() for flag in flags)).inc()
        return scores

    batcher = RequestBatcher(predict_batch)
    parser = ThreadPoolExecutor(1)  # Parsing holds the GIL, so more threads only take more memory.

    async def score_request(request: Request) -> Response:
        _check_version(request, served.model.run_name)
        json_length = request.headers.get("Inference-Header-Content-Length")
        async with open_requests:
            parsed, images = await asyncio.wrap_future(
                parser.submit(protocol.parse_request, await read_body(request), json_length)
            )
            reply = protocol.build_response(parsed, await batcher.score_images(images))
        _check_version(request, reply["model_version"])  # A promotion may have come in between.
        return JSONResponse(reply)

    async def infer_images(request: Request) -> Response:
        try:
            with metrics.seconds.time():
                response = await score_request(request)
        except HTTPException as error:
            response = await _render_error(request, error)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_CLOSED_REQUEST)
        except Exception:
            logger.exception("Scoring failed.")
            response = JSONResponse({"error": "Scoring failed. The server's log says why."}, 500)
        metrics.requests.labels(response.status_code).inc()
        return response

    async def follow_store() -> None:
        while served.follows_store:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(served.refresh_model)

    @asynccontextmanager
    async def run_background_tasks(_: Starlette) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(each) for each in (batcher.process_queue(), follow_store())]
        yield
        for task in tasks:
            task.cancel()

    async def get_metrics(_: Request) -> Response:
        content = prometheus.generate_latest(metrics.registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def get_model_metadata(request: Request) -> Response:
        run_name = str(served.model.run_name)
        _check_version(request, run_name)
        return JSONResponse(protocol.build_metadata(run_name))

    async def get_model_readiness(request: Request) -> Response:
        _check_version(request, served.model.run_name)
        return JSONResponse({"name": protocol.MODEL_NAME, "ready": True})

    def require_token(endpoint: Endpoint) -> Endpoint:
        async def check_token(request: Request) -> Response:
            scheme, _, sent = request.headers.get("Authorization", "").partition(" ")
            is_equal = secrets.compare_digest(sent.strip().encode(), token.encode())
            if token and not (is_equal and scheme.lower() == "bearer"):
                message = "Send the server's token as `Authorization: Bearer TOKEN`."
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
            return await endpoint(request)

        return check_token

    server = {"name": "melaflow", "version": melaflow.__version__}
    routes = [
        Route("/v2/health/live", _reply_with({"live": True})),
        Route("/v2/health/ready", _reply_with({"ready": True})),
        Route("/v2", require_token(_reply_with(server | {"extensions": ["binary_tensor_data"]}))),
        Route("/metrics", require_token(get_metrics)),
    ]
    for path in (_MODEL_PATH, f"{_MODEL_PATH}/versions/{{version}}"):
        routes += [
            Route(path, require_token(get_model_metadata)),
            Route(f"{path}/ready", get_model_readiness),
            Route(f"{path}/infer", require_token(infer_images), methods=["POST"]),
        ]
    app = Starlette(
        routes=routes,
        lifespan=run_background_tasks,
        exception_handlers={HTTPException: _render_error},
    )
    app.router.default = _refuse_unknown_path
    return app


def _check_version(request: Request, run_name: str | None) -> None:
    """A path that names a version gets that run's answer or none."""
    version = request.path_params.get("version", run_name)
    if version != run_name:
        message = f"The run {version!r} is not being served. {_MODEL_PATH} names the one that is."
        raise HTTPException(404, message)


async def _refuse_unknown_path(*_: object) -> None:
    raise HTTPException(404, f"No such path. The only model is at {_MODEL_PATH}.")


def _reply_with(content: dict[str, Any]) -> Endpoint:
    async def send_content(_: Request) -> Response:
        return JSONResponse(content)

    return send_content


async def _render_error(_: Request, error: Any) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
