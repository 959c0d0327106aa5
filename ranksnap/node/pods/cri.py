"""Asks a node's container runtime, through the interface that the kubelet uses: gRPC on a Unix socket."""

import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import httpx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ranksnap.model.errors import Unavailable

Schema = Mapping[str, Mapping[str, tuple[int, str]]]
"""The fields of each message, with their numbers and types. A type that ends with * is repeated."""

SCHEMA: Schema = {
    "Pair": {"key": (1, "string"), "value": (2, "string")},
    "Id": {"id": (1, "string")},
    "Name": {"name": (1, "string")},
    "ListContainersRequest": {"filter": (1, "Id")},
    "ListContainersResponse": {"containers": (1, "Container*")},
    "Container": {
        "id": (1, "string"),
        "sandbox": (2, "string"),
        "metadata": (3, "Name"),
        "image": (5, "string"),
    },
    "ContainerStatusRequest": {"id": (1, "string"), "verbose": (2, "bool")},
    "ContainerStatusResponse": {"status": (1, "Status"), "info": (2, "Pair*")},
    "Status": {"mounts": (14, "Mount*")},
    "Mount": {"inside": (1, "string"), "source": (2, "string"), "readonly": (3, "bool")},
    "PodSandboxStatusRequest": {"id": (1, "string")},
    "PodSandboxStatusResponse": {"status": (1, "Sandbox")},
    "Sandbox": {"metadata": (2, "SandboxMetadata")},
    "SandboxMetadata": {"name": (1, "string"), "uid": (2, "string"), "namespace": (3, "string")},
    "ImageStatusRequest": {"image": (1, "Name"), "verbose": (2, "bool")},
    "ImageStatusResponse": {"image": (1, "Image"), "info": (2, "Pair*")},
    "Image": {"id": (1, "string"), "tags": (2, "string*"), "digests": (3, "string*")},
}
"""As much of `runtime.v1` as is used. On the wire a map is a list of pairs, and only the numbers count."""

_FRAME = struct.Struct("!BI")
_PATIENCE_SECONDS = 30.0
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "bool": _Field.TYPE_BOOL, "int64": _Field.TYPE_INT64}


def message_types(schema: Schema) -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="cri.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field, (number, written) in fields.items():
            kind = written.removesuffix("*")
            message.field.add(
                name=field,
                number=number,
                label=_Field.LABEL_OPTIONAL if kind == written else _Field.LABEL_REPEATED,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else f".{kind}",
            )
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


@cache
def _usual_types() -> dict[str, Any]:
    return message_types(SCHEMA)


class Runtime:
    def __init__(self, socket: Path, types: Mapping[str, Any] | None = None) -> None:
        self._socket = socket
        self._types = types or _usual_types()
        transport = httpx.HTTPTransport(uds=str(socket), http1=False, http2=True, verify=False)
        self._http = httpx.Client(transport=transport, timeout=_PATIENCE_SECONDS, trust_env=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def ask(self, method: str, **fields: object) -> Any:
        request = self._types[f"{method}Request"](**fields).SerializeToString()
        service = "ImageService" if "Image" in method else "RuntimeService"
        try:
            answer = self._http.post(
                f"http://localhost/runtime.v1.{service}/{method}",
                content=_FRAME.pack(0, len(request)) + request,
                headers={"content-type": "application/grpc", "te": "trailers"},
            )
            # A call that fails has no message, and then its status comes with the headers.
            if len(answer.content) >= _FRAME.size and answer.is_success:
                return self._types[f"{method}Response"].FromString(answer.content[_FRAME.size :])
            cause = unquote(answer.headers.get("grpc-message", "it gave no answer"))
        except (httpx.HTTPError, DecodeError) as error:
            cause = str(error) or type(error).__name__
        raise Unavailable(f"the container runtime at {self._socket} failed {method}: {cause}")
