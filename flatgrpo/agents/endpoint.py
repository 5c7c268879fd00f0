"""The HTTP server that agents call: an ASGI application on uvicorn, on the sampler's event loop.

A random key names each open `Session`. A reply is sampled whole and then sent, or replayed as a stream. While a client
waits, it gets keep-alives. If it gives up even so and asks again, it gets the reply to its first attempt.
"""

import asyncio
import hashlib
import json
import re
import secrets
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from flatgrpo.agents import anthropic_messages, openai_chat, openai_responses
from flatgrpo.agents.protocol import ChatRequest, Completion, Json, Refusal, without_nulls
from flatgrpo.agents.session import Session
from flatgrpo.errors import UserError, brief, log_once
from flatgrpo.prompts.messages import BadPrompt

APIS: dict[str, Any] = {
    "/chat/completions": openai_chat,
    "/messages": anthropic_messages,
    "/messages/count_tokens": anthropic_messages,
    "/responses": openai_responses,
}
MAX_BODY_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 2
Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]


@dataclass
class Attempt:
    completion: asyncio.Task[Completion]
    abandoned: bool = False  # its client has hung up, and no retry has taken its place


@dataclass
class Client:
    """What we keep about whoever has one key."""

    session: Session
    attempts: dict[bytes, list[Attempt]] = field(default_factory=lambda: defaultdict(list))  # by the request's digest
    histories: dict[str, list[Json]] = field(default_factory=dict)  # by id, the items up to the end of each response

    def attempt(self, digest: bytes, is_retry: bool, request: ChatRequest) -> Attempt:
        """An equal request is a new call unless it says that it is a retry, or an earlier one's client has hung up."""
        earlier = self.attempts[digest]
        for attempt in earlier:
            if attempt.abandoned:
                attempt.abandoned = False
                return attempt
        if not (earlier and is_retry):
            earlier.append(Attempt(self.session.start(request)))
        return earlier[-1]


class Endpoint:
    def __init__(self, host: str, port: int, model_name: str) -> None:
        """With a `port` of 0, it takes a free one."""
        self.model_name = model_name
        self.clients: dict[str, Client] = {}  # by key
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}, port {port} ({error}). Name another host or port.") from None
        self.host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # as a client on this machine names it
        self.origin = f"http://{f'[{self.host}]' if ':' in host else self.host}:{self.socket.getsockname()[1]}"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Answer requests meanwhile. The port stays ours in between."""
        import uvicorn

        options: Json = {"lifespan": "off", "ws": "none", "log_config": None, "log_level": "critical"}
        options["timeout_keep_alive"] = 3600  # or a request could meet a connection just as we close it
        server = uvicorn.Server(uvicorn.Config(self, timeout_graceful_shutdown=1, interface="asgi3", **options))
        server.capture_signals = nullcontext  # type: ignore[assignment]  # Ctrl-C is for the sampler
        task = asyncio.create_task(server.serve([self.socket.dup()]))
        try:
            yield
        finally:
            server.should_exit = True
            await task

    @asynccontextmanager
    async def opened(self, session: Session) -> AsyncIterator[str]:
        """Yields the session's key, which is good until the block ends."""
        key = f"sk-{secrets.token_hex(24)}"
        self.clients[key] = Client(session)
        try:
            yield key
        finally:
            del self.clients[key]
            await session.close()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        # OpenAI's clients want /v1 in their base URL and Anthropic's add it, so one URL serves both this way.
        path = re.sub(r"^(/v1)+|/$", "", scope["path"])
        api = APIS.get(path, anthropic_messages if "anthropic-version" in headers else openai_chat)
        keys = headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]
        client = next(filter(None, map(self.clients.get, keys)), None)
        try:
            if client is None:
                raise Refusal("This API key is not that of a running episode.", 401, "invalid_api_key")
            if scope["method"] == "GET" and path.startswith("/models"):
                return await _send_json(send, self._models(path.removeprefix("/models").removeprefix("/")))
            if scope["method"] != "POST" or path not in APIS:
                raise Refusal(f"This endpoint serves POST to {', '.join(APIS)}, and GET of /models.", 404)
            content = await _read_body(receive, int(headers.get("content-length", 0)))
            if client not in map(self.clients.get, keys):
                raise Refusal("The episode has ended.", 401, "invalid_api_key")
            body = self._body(content, client)
            request = ChatRequest.model_validate(without_nulls(api.read(body)))
            if path == "/messages/count_tokens":
                return await _send_json(send, {"input_tokens": len(client.session.prepare(request).context.ids)})
            is_retry = headers.get("x-stainless-retry-count", "0") != "0"
            attempt = client.attempt(hashlib.sha256(path.encode() + content).digest(), is_retry, request)
        except Exception as error:  # whatever a request trips over is its own problem
            refusal = _as_refusal(error)
            if client and refusal.status != 404:
                client.session.refusals.append(f"{refusal!s:.400}")
                kind = refusal.code or str(refusal)[:20]
                log_once(f"warning: the endpoint has refused a request. {refusal!s:.400}", kind=f"refusal {kind}")
            return await _send_json(send, api.error(refusal), refusal.status)
        await self._reply(api, body, client, attempt, receive, send)

    def _body(self, content: bytes, client: Client) -> Json:
        body = without_nulls(json.loads(content))
        if previous := body.get("previous_response_id"):
            if previous not in client.histories:
                raise Refusal(
                    f"Previous response with id {previous!r:.80} not found.", code="previous_response_not_found"
                )
            body["input"] = client.histories[previous] + openai_responses.items(body.get("input", []))
        return body

    async def _reply(
        self, api: Any, body: Json, client: Client, attempt: Attempt, receive: Receive, send: Send
    ) -> None:
        streams, started = bool(body.get("stream")), False

        async def write(text: str, more: bool) -> None:
            nonlocal started
            if not started:
                await _send_head(send, 200, "text/event-stream" if streams else "application/json")
                started = True
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        hung_up = asyncio.ensure_future(receive())  # after the body, that is all that can come
        waited: list[asyncio.Future[Any]] = [attempt.completion, hung_up]
        while not (await asyncio.wait(waited, timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
            await write(": keep-alive\n\n" if streams else "\n", more=True)  # JSON may begin with white space
        if hung_up.done():
            attempt.abandoned = True
            return
        hung_up.cancel()
        if attempt.completion.cancelled() or attempt.completion.exception():  # uvicorn closes the connection
            return
        response = api.write(attempt.completion.result(), body)
        if api is openai_responses and body.get("store", True):
            client.histories[response["id"]] = api.items(body["input"]) + response["output"]
        await write("".join(api.events(response, body)) if streams else json.dumps(response), more=False)

    def _models(self, name: str) -> Json:
        """With the fields of both APIs. Any model that is asked for by name exists."""
        name, is_one = name or self.model_name, bool(name)
        model = {"id": name, "object": "model", "created": 0, "owned_by": "flatgrpo"}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return model if is_one else {"object": "list", "data": [model], "has_more": False}


async def _read_body(receive: Receive, announced: int) -> bytes:
    content, more = bytearray(), True
    while more:
        if max(announced, len(content)) > MAX_BODY_BYTES:
            raise Refusal(f"The request is larger than {MAX_BODY_BYTES // 2**20} MB.", 413)
        message = await receive()
        content += message.get("body", b"")
        more = message.get("more_body", False)
    return bytes(content)


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case UserError():
            return Refusal(str(error))
        case BadPrompt():
            return Refusal(f"The request {error}.")
        case ValidationError():
            first = error.errors()[0]
            return Refusal(f"The request's field {first['loc'][0]} is wrong: {first['msg']}.")
        case KeyError():
            return Refusal(f"The request lacks the field {error}.")
    return Refusal(f"The request is malformed ({brief(error):.300}).")


async def _send_head(send: Send, status: int, kind: str) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", kind.encode())]})


async def _send_json(send: Send, body: Json, status: int = 200) -> None:
    await _send_head(send, status, "application/json")
    await send({"type": "http.response.body", "body": json.dumps(body).encode()})
