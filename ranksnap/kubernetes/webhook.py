"""The HTTPS server that Kubernetes calls for labelled pods and for warm starts. It holds no credentials."""

import base64
import json
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from ranksnap.kubernetes.pods import NodeFolders, hand_down, wrap
from ranksnap.model.errors import BadUsage

MAX_REVIEW_BYTES = 4 << 20
"""Kubernetes takes no object over 3 MiB."""


def create_app(folders: NodeFolders) -> Starlette:
    async def mutate(request: Request) -> Response:
        body = await request.body()
        try:
            verdict = _judge(json.loads(body)["request"], folders)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return PlainTextResponse("the body must be an AdmissionReview of a pod.", 400)
        return JSONResponse({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"} | verdict)

    async def health(_: Request) -> Response:
        return PlainTextResponse("ready")

    routes = [Route("/mutate", mutate, methods=["POST"]), Route("/health", health)]
    return Starlette(routes=routes, max_body_size=MAX_REVIEW_BYTES)


def _judge(asked: dict[str, Any], folders: NodeFolders) -> dict[str, Any]:
    try:
        document, namespace = asked["object"], asked["namespace"]
        if "template" in document["spec"]:
            patch = json.dumps(hand_down(document, asked.get("oldObject"), namespace, folders))
        else:
            patch = json.dumps(wrap(document, namespace, folders))
        answer = {
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": base64.b64encode(patch.encode()).decode(),
        }
    except BadUsage as error:
        answer = {"allowed": False, "status": {"code": 422, "message": str(error)}}
    return {"response": {"uid": asked["uid"], **answer}}


def serve(folders: NodeFolders, host: str, port: int, certificate: Path, key: Path) -> None:
    config = uvicorn.Config(
        create_app(folders), host, port, access_log=False, ssl_certfile=certificate, ssl_keyfile=key
    )
    try:
        config.load()
    except OSError as error:
        raise BadUsage(f"cannot use the TLS certificate {certificate} and its key: {error}") from None
    uvicorn.Server(config).run()
