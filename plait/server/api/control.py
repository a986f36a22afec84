"""The routes of --enable-control-api, with the paths, fields and replies of vLLM's and SGLang's.

Unlike the routes that generate, they are rare and small, so FastAPI parses them.
"""

import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import Field, NonNegativeInt, model_validator
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.errors import RequestError
from plait.model.loading.adapter_files import is_adapter
from plait.scheduler.control import messages
from plait.scheduler.control.messages import MEMORIES, SLEEP_LEVELS, Backend, Memory
from plait.server.api.body import parse_json, read_body
from plait.server.api.control_access import check_caller
from plait.server.api.endpoint import ready_service
from plait.server.api.errors import ApiError
from plait.server.api.reply import VERSIONS_USED
from plait.server.control import ControlError, ControlLine, Mode
from plait.server.schemas.base import Schema
from plait.server.service import Service

log = logging.getLogger(__name__)

Json = dict[str, Any]
Version = Annotated[str, Field(pattern=r"^[!-~]([ -~]{0,126}[!-~])?$")]  # it goes into a header
TensorType = Literal["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "uint8", "int32"]


async def _service(request: Request) -> Service:
    check_caller(request)
    return ready_service(request)


Served = Annotated[Service, Depends(_service)]


async def _line(service: Served) -> ControlLine:
    return service.dispatcher.control


Line = Annotated[ControlLine, Depends(_line)]


class _JsonRoute(APIRoute):
    """A route whose body is bounded, and is JSON whatever its content type says, as elsewhere."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            body = await read_body(request, lambda size: None)
            if body:
                parse_json(body)  # for its limits and its errors

            async def receive() -> Message:
                return {"type": "http.request", "body": body}

            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handler(Request(request.scope, receive))

        return handle


router = APIRouter(tags=["control"], route_class=_JsonRoute)


def add_control_routes(app: FastAPI, *, keyed: bool) -> None:
    if not keyed:
        who = "that reaches it" if app.state.options.allow_keyless_control else "on this machine"
        log.warning("With no --api-key, any program %s can replace this server's weights", who)
    app.include_router(router)
    app.add_exception_handler(ControlError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    app.add_middleware(_VersionHeader, service=app.state.service)


async def _refuse(request: Request, error: Exception) -> Response:
    field, problem = None, str(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or "body"
        problem = f"{field}: {first['msg'].removeprefix('Value error, ')}"
    status = 503 if request.app.state.service.trouble else 400
    return ApiError(status, problem, field).response(request.scope["path"])


class _VersionHeader:
    """Middleware that names the weights that computed a whole reply, or else those now served."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start" and not self._service.trouble:
                served = self._service.dispatcher.control.status.version
                for version in scope.get(VERSIONS_USED) or [served]:
                    MutableHeaders(scope=message).append("x-weight-version", version)
            await send(message)

        await self._app(scope, receive, stamped)


# Pausing and sleeping


@router.post("/pause")
async def pause(line: Line, mode: Mode = "abort", clear_cache: bool = True) -> Json:
    await line.halt(messages.Pause(mode == "abort", clear_cache), mode)
    return {"status": "paused"}


@router.post("/resume")
async def resume(line: Line) -> Json:
    await line.call(messages.Resume())
    return {"status": "resumed"}


@router.post("/abort_requests")
async def abort_requests(
    line: Line, request_ids: Annotated[list[str] | None, Body(embed=True)] = None
) -> Json:
    """Ends every request."""
    if request_ids:
        raise ApiError(400, "request_ids: close a request's connection to abort it", "request_ids")
    await line.call(messages.AbortAll())
    return {"status": "aborted"}


@router.post("/reset_prefix_cache")
@router.post("/flush_cache")
@router.post("/reset_encoder_cache")
@router.post("/reset_mm_cache")
async def reset_prefix_cache(line: Line, reset_external: bool = False) -> Json:
    """Always succeeds: running requests compute their state again."""
    await line.call(messages.ResetCache(folder=reset_external))
    return {"success": True}


@router.post("/sleep")
async def sleep(
    line: Line, level: Annotated[int, Query(ge=0, le=2)] = 1, mode: Mode = "abort"
) -> Json:
    await line.halt(messages.Sleep(SLEEP_LEVELS[level], abort=mode == "abort"), mode)
    return {"status": "sleeping", "level": level}


@router.post("/wake_up")
async def wake_up(
    line: Line, tags: Annotated[list[Memory | Literal["scheduling"]] | None, Query()] = None
) -> Json:
    memories = tuple(memory for memory in MEMORIES if not tags or memory in tags)
    status = await line.call(messages.Wake(memories))
    return {"status": "sleeping" if status.sleeping else "awake", "tags": tags}


# Weights from a folder


class FromDisk(Schema):
    """A checkpoint or an adapter to serve."""

    model_path: str
    weight_version: Version | None = None
    abort_all_requests: bool = False


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(service: Served, line: Line, body: FromDisk) -> Json:
    if body.abort_all_requests:
        await line.call(messages.AbortAll())
    status = await line.call(messages.LoadCheckpoint(body.model_path, version=body.weight_version))
    if service.names != service.first_names and not is_adapter(Path(body.model_path).expanduser()):
        service.names = service.base_names  # the adapter has gone, so its name goes
    return {"success": True, "message": "Weights updated", "weight_version": status.version}


class NamedAdapter(Schema):
    """An adapter, and the model's name while it is merged."""

    lora_name: str = Field(min_length=1)
    lora_path: str


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(service: Served, line: Line, body: NamedAdapter) -> Json:
    """The base's names go, since a request for them would get the adapter's results."""
    status = await line.call(messages.LoadAdapter(body.lora_path))
    service.names = [body.lora_name]
    return {"success": True, "weight_version": status.version}


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(
    service: Served, line: Line, lora_name: Annotated[str, Body(embed=True)]
) -> Json:
    if service.names == service.base_names or lora_name not in service.names:
        raise ApiError(404, f"lora_name: {lora_name[:200]!r} is not loaded", "lora_name")
    status = await line.call(messages.LoadAdapter(None))
    service.names = service.base_names
    return {"success": True, "weight_version": status.version}


# Weights from a trainer


class InitInfo(Schema):
    """Where the trainer's store is, and the group that it forms with the server's ranks."""

    unsupported = {"nccl_unique_id_b64": (), "use_load_plan": (False,)}  # noqa: RUF012

    master_address: str
    master_port: int = Field(gt=0, lt=65536)
    rank_offset: int = Field(gt=0)
    world_size: int
    backend: Backend | None = Field(None, description="By default, the server's.")
    packed: bool = False
    packed_buffer_size_bytes: int = Field(1 << 30, ge=16)


class UpdateInfo(Schema):
    """The tensors that the trainer is about to broadcast, in order."""

    unsupported = {"src": (0,), "packed": ()}  # noqa: RUF012

    names: list[str] = Field(min_length=1)
    dtype_names: list[TensorType]
    shapes: list[tuple[NonNegativeInt, ...]]

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise RequestError("names, dtype_names and shapes should be equally long")
        return self


@router.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(
    service: Served, line: Line, init_info: Annotated[InitInfo, Body(embed=True)]
) -> Json:
    """Returns once the trainer has joined too."""
    info, ranks = init_info, service.options.ranks
    if info.rank_offset + ranks > info.world_size:
        problem = f"has no room for this server's {ranks} ranks from {info.rank_offset} on"
        raise ApiError(400, f"init_info.world_size: {problem}", "init_info.world_size")
    join = messages.JoinTrainer(
        backend=info.backend or service.options.weight_transfer_backend,  # type: ignore[arg-type]
        host=info.master_address,
        port=info.master_port,
        rank_offset=info.rank_offset,
        world_size=info.world_size,
        packed_bytes=info.packed_buffer_size_bytes if info.packed else None,
    )
    await line.call(join)
    return {"message": "Weight transfer initialized"}


@router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(line: Line) -> Json:
    await line.call(messages.LeaveTrainer())
    return {"message": "Weight transfer shut down"}


@router.post("/start_weight_update")
async def start_weight_update(line: Line) -> Json:
    await line.call(messages.StartUpdate())
    return {"message": "Weight update started"}


class _PartRoute(_JsonRoute):
    """A route whose bad body fails the open update, or finishing would commit the other parts."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            line = await _line(await _service(request))  # a stranger must not fail it
            try:
                return await handler(request)
            except (ApiError, RequestValidationError):
                await line.call(messages.GiveUpUpdate())
                raise

        return handle


async def update_weights(line: Line, update_info: Annotated[UpdateInfo, Body(embed=True)]) -> Json:
    """Returns once the trainer has broadcast these tensors."""
    info = update_info
    await line.call(messages.Receive(info.names, list(info.dtype_names), info.shapes))
    return {"message": "Weights updated"}


router.add_api_route(
    "/update_weights", update_weights, methods=["POST"], route_class_override=_PartRoute
)


@router.post("/finish_weight_update")
async def finish_weight_update(
    line: Line, weight_version: Annotated[Version | None, Body(embed=True)] = None
) -> Json:
    status = await line.call(messages.FinishUpdate(version=weight_version))
    return {"message": "Weight update finished", "weight_version": status.version}


@router.post("/update_weight_version")
async def update_weight_version(
    line: Line, new_version: Annotated[Version, Body(embed=True)]
) -> Json:
    await line.call(messages.SetVersion(new_version))
    return {"success": True, "new_version": new_version}


# Information


@router.get("/is_paused")
async def is_paused(line: Line) -> Json:
    return {"is_paused": line.status.paused}


@router.get("/is_sleeping")
async def is_sleeping(line: Line) -> Json:
    return {"is_sleeping": line.status.sleeping}


@router.get("/weight_info")
async def weight_info(line: Line) -> Json:
    return {"weight_version": line.status.version, "broken": line.status.broken}


@router.get("/get_world_size")
async def get_world_size(service: Served, include_dp: bool = True) -> Json:
    return {"world_size": service.options.ranks if include_dp else service.options.replica_size}


@router.get("/server_info")
async def server_info(service: Served) -> Json:
    """The settings that trainers check, where vLLM has them."""
    options = service.options
    model = {
        "model": options.model,
        "served_model_name": service.names[0],
        "dtype": f"torch.{service.ready.dtype}",
        "max_model_len": service.frontend.max_model_len,
        "logprobs_mode": options.logprobs_mode,
        "max_logprobs": options.max_logprobs,
        "return_sampling_mask": False,
        "quantization": options.quantization,
    }
    parallel = {
        "tensor_parallel_size": options.tensor_parallel_size,
        "data_parallel_size": options.data_parallel_size,
        "world_size": options.replica_size,
    }
    config = {
        "model_config": model,
        "parallel_config": parallel,
        "cache_config": {"enable_prefix_caching": options.enable_prefix_caching},
        "lora_config": None,  # so that trainers merge their adapters, rather than send many
        "scheduler_config": {"max_num_seqs": service.ready.max_num_seqs},
        "weight_transfer_config": {"backend": options.weight_transfer_backend},
    }
    return {"vllm_config": config}
