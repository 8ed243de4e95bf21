"""Binds the socket and runs the server until it is terminated."""

import ipaddress
import logging
import re
import socket

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from melaflow import events
from melaflow.errors import Refusal
from melaflow.serving.app import create_app
from melaflow.serving.served_model import ServedModel, logger
from melaflow.store import open_store

MIN_TOKEN_LENGTH = 16


def serve_model(store: str, run_name: str | None, host: str, port: int, token: str) -> None:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise Refusal(f"--host {host!r} must be an IP address, such as 0.0.0.0.") from None
    if (token or not address.is_loopback) and len(token) < MIN_TOKEN_LENGTH:
        raise Refusal(
            f"Set MELAFLOW_SERVE_TOKEN to a token of at least {MIN_TOKEN_LENGTH} characters, such"
            " as the output of `openssl rand -hex 32`. Only a loopback address may do without one."
        )
    if not re.fullmatch(r"[!-~]*", token):
        raise Refusal("MELAFLOW_SERVE_TOKEN must be printable ASCII without spaces.")
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    # Without a listener that drops them, each batch would draw a progress bar.
    with events.add_listener(lambda _: None):
        app = create_app(ServedModel(open_store(store), run_name), token)
        try:
            listener = socket.create_server((str(address), port), family=family)
        except OSError as error:
            raise Refusal(f"Can't listen on {address} at --port {port}: {error}.") from None
        # Accepted sockets inherit this. Without it, a reply can wait 40 ms for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url_host = f"[{address}]" if address.version == 6 else str(address)
        if not token:
            # A web page could otherwise reach the server by rebinding its own name to loopback.
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", url_host])
        logger.info("Listening on http://%s:%d", url_host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
