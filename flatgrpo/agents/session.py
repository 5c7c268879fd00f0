"""One episode's requests: from the agent's messages to exact tokens, and from the sampled tokens to a reply.

An agent sends its whole history each time, with our earlier replies parsed. Rendering those again would not always give
the tokens that were sampled, since `{"a":1}` comes back as `{"a": 1}`. So a session remembers each conversation that it
has answered. Where a request goes on from one, the template gets the replies as the model wrote them, and from there on
all is as in the built-in tool loop. A reply that comes back changed, even just without its reasoning, is rendered as it
came, since that is what any server would show the model.
"""

import asyncio
import hashlib
import json
import uuid
import zlib
from collections import Counter
from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from flatgrpo.agents.protocol import ChatRequest, Choice, Completion, Json, Refusal, TooLong
from flatgrpo.chat.grammar import Matcher
from flatgrpo.chat.reasoning import REASONING_KEYS
from flatgrpo.chat.replies import Message, Reply, Schema, add_call_ids, tool_name
from flatgrpo.chat.template import tokenisable
from flatgrpo.engine import AsyncEngine, Request, draw_uniforms
from flatgrpo.errors import log_once
from flatgrpo.prompts import messages as messages_module
from flatgrpo.redact import hide_known
from flatgrpo.trajectory import Call, Context, Trajectory

CACHED_CONVERSATIONS = 8  # of an episode. The engine keeps the keys and values of those that it has used last.
LONGEST_TOKEN = 64  # characters. Text that would be too long even so is refused before it is tokenised.
SAMPLING_FIELDS = ("temperature", "top_k", "top_p")
# These too would change the reply, or ask for what we do not give. Each is listed with its value that asks for nothing.
IGNORED_FIELDS: Json = dict.fromkeys(("seed", "reasoning", "reasoning_effort", "thinking"))
IGNORED_FIELDS |= {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}
IGNORED_FIELDS |= {"logit_bias": {}, "logprobs": False, "parallel_tool_calls": True, "chat_template_kwargs": {}}
WHERE = "The request"


@dataclass
class Answered:
    """A conversation that ends with a reply of ours."""

    call: Call
    reply: Reply
    history: list[Message]  # as the template gets it


@dataclass
class Query:
    """A request that is ready to be sampled."""

    context: Context
    history: list[Message]
    tools: list[Schema]
    key: bytes  # of the conversation as the agent sent it


class Session:
    def __init__(
        self,
        engine: AsyncEngine,
        trajectory: Trajectory,
        seed: tuple[int, ...],
        max_new_tokens: int,
        max_calls: float,
        json_schema: Schema | None = None,  # for requests that name none
    ) -> None:
        self.engine, self.trajectory, self.seed = engine, trajectory, seed
        self.encoder, self.template = trajectory.encoder, trajectory.encoder.template
        self.template.abridges = False
        self.max_new_tokens, self.max_calls, self.json_schema = max_new_tokens, max_calls, json_schema
        self.answered: dict[bytes, Answered] = {}  # by the key of the conversation
        self.times_asked: Counter[int] = Counter()  # by context
        self.tool_calls = 0  # so far, which gives each its id
        self.cached: list[Hashable] = []  # owners of keys and values in the engine's cache, the last used last
        self.running: set[asyncio.Task[Completion]] = set()
        self.fault: BaseException | None = None  # of our own, while sampling
        # For the episode's scores:
        self.first_messages: list[Message] = []
        self.replies: list[Completion] = []
        self.refusals: list[str] = []

    def start(self, request: ChatRequest) -> asyncio.Task[Completion]:
        """Begin to sample a request, which is refused at once if it is refused at all."""
        if self.times_asked.total() + request.n > self.max_calls:
            raise Refusal(f"This episode has used up its {self.max_calls} calls (agent.max_calls).", code="max_calls")
        query = self.prepare(request)
        tokens, limit = len(query.context.ids), self.encoder.max_tokens
        if limit and tokens >= limit:
            raise TooLong(tokens, limit)
        most = min(filter(None, (request.max_tokens, self.max_new_tokens, limit and limit - tokens)))
        matchers = [self._matcher(request, query) for _ in range(request.n)]
        self.engine.engine.check(
            Request(
                query.context.ids,
                self.engine.params,
                np.empty(most, np.float32),
                query.context.images,
                matcher=matchers[0],
            )
        )
        self.first_messages = self.first_messages or query.history
        # The random numbers follow from the context, so they do not depend on which of two sub-agents asks first.
        asked, uniforms = zlib.crc32(np.array(query.context.ids).tobytes()), []
        for _ in range(request.n):
            uniforms += [*draw_uniforms((*self.seed, asked, self.times_asked[asked]), 1, most)]
            self.times_asked[asked] += 1

        async def complete() -> Completion:
            samples = (self._sample(request, query, *own) for own in zip(uniforms, matchers, strict=True))
            choices = await asyncio.gather(*samples)
            self.replies.append(Completion(uuid.uuid4().hex, query.context.role, tokens, choices))
            return self.replies[-1]

        task = asyncio.create_task(complete())
        self.running.add(task)
        task.add_done_callback(self._end)
        return task

    def _end(self, task: asyncio.Task[Completion]) -> None:
        self.running.remove(task)
        if not task.cancelled():
            self.fault = self.fault or task.exception()

    async def close(self) -> None:
        """A reply that is not finished by now can have had no effect on the episode, and is dropped."""
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)
        for owner in self.cached:
            self.engine.end_session(owner)
        if self.fault:
            raise self.fault

    def prepare(self, request: ChatRequest) -> Query:
        tools = messages_module.schemas(json.dumps(request.tools), WHERE)
        sent = self._parsed(request.messages)
        size, limit = len(str([tools, *((x["content"], x.get("tool_calls")) for x in sent)])), self.encoder.max_tokens
        if limit and size > limit * LONGEST_TOKEN:
            raise TooLong(size // LONGEST_TOKEN, limit)
        if tools:
            self.template.check_calls(tools[0], sent[0]["content"])
        images = self.encoder.take_images(sent)
        # `keys[n]` stands for the tools and the first n messages.
        keys = list(accumulate(sent, self._key_after, initial=hashlib.sha256(repr(tools).encode()).digest()))
        if "tool_calls" in self.template.drops:
            sent = list(map(_with_calls_as_text, sent))

        # Go on from the longest beginning of the conversation that ends with a reply of ours.
        known = max((count for count in range(len(sent)) if keys[count] in self.answered), default=0)
        earlier = self.answered.get(keys[known])
        if earlier and images[: len(earlier.call.row.images)] == earlier.call.row.images:
            context, history = self.trajectory.next_context(
                earlier.call, earlier.reply, earlier.history, sent[known:], tools, images
            )
        else:
            history = self.encoder.without_markers(sent) if images else sent
            context = self.trajectory.context(tokenisable(self.template.render(history, WHERE, tools)), images)
        context.role = tokenisable(request.model)
        self.encoder.check_ids(context.ids)
        return Query(context, history, tools, keys[-1])

    def _parsed(self, given: list[Json]) -> list[Message]:
        """As a dataset's messages are read. A tool's result gets the tool's name, which some templates write."""
        names: dict[str, str] = {}
        template = copy(self.template)
        template.drops = template.drops - {"tool_calls"}  # `prepare` writes them into the content
        parsed = add_call_ids(messages_module.parse([{"content": ""} | x for x in given], template, WHERE))
        for message in parsed:
            if message["role"] != "assistant":  # as in an environment's results
                message["content"] = hide_known(message["content"], passwords=False)
            names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
            if reasoning := next(filter(None, [message.pop(key, "") for key in REASONING_KEYS]), ""):
                message["reasoning_content"] = str(reasoning)
        return parsed

    def _key_after(self, key: bytes, message: Message) -> bytes:
        """The key of a conversation with one more message. It leaves out what clients change to no effect."""
        content, reads_ids = message["content"], "tool_call_id" in self.template.source
        calls = [(x["function"], reads_ids and x["id"]) for x in message.get("tool_calls", ())]
        said = [message["role"], content.strip() if message["role"] == "assistant" else content, calls]
        said += [message.get("reasoning_content", "").strip(), message.get("tool_call_id")]
        return hashlib.sha256(key + json.dumps(said, sort_keys=True, default=str).encode()).digest()

    def _matcher(self, request: ChatRequest, query: Query) -> Matcher | None:
        """For `response_format` and a forced `tool_choice`. With the first alone, the model may still call a tool."""
        tools, choice, schema = query.tools, request.tool_choice, request.output_schema()
        schema = self.json_schema if schema is None else schema
        if choice == "none":
            tools = []
        elif choice != "auto":
            if choice != "required":
                tools = [tool for tool in tools if isinstance(choice, dict) and tool_name(tool) == tool_name(choice)]
            if not tools:
                raise Refusal(f"tool_choice is {choice!r:.200}, which is none of the request's tools.")
            schema = None
        if schema is None and choice in ("auto", "none"):
            return None
        return self.engine.grammars.matcher(query.context.text, schema, tools, query.history[-1]["role"] != "assistant")

    async def _sample(
        self, request: ChatRequest, query: Query, uniforms: np.ndarray, matcher: Matcher | None
    ) -> Choice:
        context, stop = query.context, [request.stop] if isinstance(request.stop, str) else request.stop
        owner = context.row.calls[-1].sampled.session if context.row else object()
        try:
            call = await self.trajectory.sample(self.engine, context, uniforms, owner, matcher, stop)
        finally:
            self._keep_cached(owner)
        call.overridden = self._overridden(request)

        # The agent does not get its stop string, though the tokens that spell it are trained.
        text, end = call.completion, self.engine.hidden_tokens.get(call.sampled.ids[-1], "")
        stop_string = min((string for string in stop if string in text), key=text.index, default=None)
        text = text.partition(stop_string)[0] if stop_string else text
        parser = replace(self.template.parser, tools=[] if request.tool_choice == "none" else query.tools)
        reply = parser.parse(text, end, context.text)
        self.tool_calls = max(self.tool_calls, sum(len(message.get("tool_calls", ())) for message in query.history))
        reply.number_calls(self.tool_calls)
        self.tool_calls += len(reply.calls)

        message = parser.served(reply, end, context.text, knows_think="</think>" in self.template.source)
        self._remember(query, message, Answered(call, reply, [*query.history, reply.for_template]))
        calls = [(x["id"], x["function"]["name"], x["function"]["arguments"]) for x in message.get("tool_calls", ())]
        finish_reason = "tool_calls" if calls and call.sampled.finish_reason == "stop" else call.sampled.finish_reason
        reasoning, tokens = message.get("reasoning_content", ""), len(call.sampled.ids)
        hit_our_limit = finish_reason == "length" and (tokens == self.max_new_tokens or tokens != request.max_tokens)
        return Choice(message["content"], reasoning, calls, finish_reason, stop_string, tokens, hit_our_limit)

    def _remember(self, query: Query, message: Message, answered: Answered) -> None:
        self.answered[self._key_after(query.key, message)] = answered
        settings = self.template.settings
        if (
            settings.preserve_all_thinking or settings.preserve_thinking_between_tool_calls
        ):  # even if the agent drops it
            self.answered[self._key_after(query.key, message | {"reasoning_content": ""})] = answered

    def _keep_cached(self, owner: Hashable) -> None:
        self.cached = [*(other for other in self.cached if other is not owner), owner]
        if len(self.cached) > CACHED_CONVERSATIONS:
            self.engine.end_session(self.cached.pop(0))

    def _overridden(self, request: ChatRequest) -> list[str]:
        """Each field that was not followed, and what took its place."""
        given, found = request.model_extra or {}, []
        for name in SAMPLING_FIELDS:
            if name in given and given[name] != (ours := getattr(self.engine.params, name)):
                found.append(f"{name} {given[name]!r:.20} became {ours:g}")
                log_once("agent: a request sets temperature, top_k or top_p. The run's own settings are used instead.")
        for name, neutral in IGNORED_FIELDS.items():
            if given.get(name, neutral) != neutral:
                found.append(f"{name} is ignored")
                log_once(f"agent: a request sets {name}, which is ignored.")
        if (request.max_tokens or 0) > self.max_new_tokens:
            found.append(f"max_tokens {request.max_tokens} became {self.max_new_tokens}")
        return found


def _with_calls_as_text(message: Message) -> Message:
    """For a template that writes no calls, and leaves it to the prompt to describe Hermes's syntax."""
    calls = [f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    return message | {"content": message["content"] + "".join(calls)} if calls else message
