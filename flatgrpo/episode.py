"""An episode: the conversation on one prompt, its rewards, and the samples that it becomes.

trajectory.py keeps its tokens. A single turn is an episode of one call. An agent owns its conversations, so it uses
only the trajectory and the rewards of an episode; see agents/.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from flatgrpo.chat.reasoning import answer_of
from flatgrpo.chat.replies import Message, Reply, Schema, assistant
from flatgrpo.engine import AsyncEngine, draw_uniforms
from flatgrpo.errors import UserError
from flatgrpo.prompts.source import BadPrompt, Encoder, Prompt
from flatgrpo.rollouts import Sample
from flatgrpo.trajectory import Call, Context, Row, Trajectory


@dataclass(eq=False)
class Episode:
    """`start` it, and then call `chat` and `add` in turn until it is `done`."""

    prompt: Prompt
    encoder: Encoder
    max_turns: int = 1
    seed: tuple[int, ...] = ()  # it ends with the episode's number in its group
    uniforms: Any = None  # [max_new_tokens] the random numbers of the next turn
    is_multi_turn: bool = False  # if not, rewards get the turn as the model wrote it
    json_schema: Schema | None = None  # of every turn that is no tool call

    def __post_init__(self) -> None:
        self.trajectory = Trajectory(self.encoder, self.prompt.where)
        self.context = Context(self.prompt.text, self.prompt.ids, self.prompt.images)  # of the next call
        self.reply = Reply({}, {}, answer="")  # the last call, parsed
        self.tool_calls = 0  # in the conversation so far
        self.history: list[Message] = []  # the conversation as the chat template gets it, or an agent's first request
        self.messages: list[Message] = []  # those after the prompt, as rewards get them
        self.policy_version: int | None = None  # of the weights at its start, which are the oldest that it meets
        self.finish_reason = ""  # "stop", "length", "turns" or "error"; empty until then
        self.error = ""  # why it cannot be scored, if its environment or agent failed
        self.scores: dict[str, Any] = {}  # its rewards and metrics, by the names of their columns
        # Only with an agent:
        self.role: str | None = None  # the one whose calls and reward this episode has, if there are several
        self.agent_reward: float | None = None
        self.agent_text: str | None = None  # what the rewards score

    @property
    def done(self) -> bool:
        return bool(self.finish_reason)

    @property
    def reward(self) -> float | None:
        return self.scores.get("reward")

    @property
    def rows(self) -> list[Row]:
        return [row for row in self.trajectory.rows if self.role in (None, row.role)]

    @property
    def calls(self) -> list[Call]:
        """Row by row."""
        return [call for row in self.rows for call in row.calls]

    @property
    def completion_ids(self) -> list[int]:
        """All that the model wrote, with the stop tokens."""
        return [token for call in self.calls for token in call.sampled.ids]

    @property
    def completion(self) -> str:
        return "\n".join(call.completion for call in self.calls) if self.agent_text is None else self.agent_text

    def start(self, prompt: Prompt) -> None:
        """Begin with this prompt: the dataset's, or what the environment has made of it."""
        self.prompt = prompt
        self.history = [] if isinstance(prompt.content, str) else list(prompt.content)
        self.tool_calls = sum(len(message.get("tool_calls", ())) for message in self.history)
        self.context = Context(prompt.text, prompt.ids, prompt.images)

    async def chat(self, engine: AsyncEngine) -> Reply:
        """Let the model write a turn and record it. One that is cut off, or calls a tool too late, ends the episode."""
        context, template = self.context, self.encoder.template
        room = self.encoder.max_tokens - len(context.ids) if self.encoder.max_tokens else None
        session = self if self.max_turns > 1 else None  # the engine keeps a session's cache between its turns
        matcher = None
        if self.json_schema:
            is_chat = bool(self.history) and self.history[-1]["role"] != "assistant"
            matcher = engine.grammars.matcher(context.text, self.json_schema, template.tools, is_chat)
        call = self.last_call = await self.trajectory.sample(engine, context, self.uniforms[:room], session, matcher)

        text, end = call.completion, engine.hidden_tokens.get(call.sampled.ids[-1], "")
        reply = self.reply = template.parser.parse(text, end, context.text)
        reply.number_calls(self.tool_calls)
        self.messages.append(reply.message if self.is_multi_turn else assistant(text))
        if self.history and self.history[-1]["role"] == "assistant":
            begun = self.history.pop()["content"]  # the prompt had begun this turn
            reply = self.reply = template.parser.parse(begun + text, end, context.text.removesuffix(begun))
            reply.number_calls(self.tool_calls)
            reply.answer = reply.answer.removeprefix(answer_of(begun))
        self.history.append(reply.for_template)
        self.tool_calls += len(reply.calls)

        if call.sampled.finish_reason == "length":
            self.finish_reason = "length"
        elif reply.calls and call.number == self.max_turns:
            self.finish_reason = "turns"
        return reply

    def add(self, answers: list[Message]) -> None:
        """Go on with the tools' results or the user's message. With no answers, the episode ends.

        An answer that the model never gets to see is left out, so that no reward can take it for the model's own.
        """
        turns = self.trajectory.count
        if not answers:
            self.finish_reason = self.finish_reason or "stop"
        elif turns == self.max_turns:
            self.finish_reason = "turns"
        else:
            try:
                images = self.context.images + self.encoder.take_images(answers)
            except BadPrompt as error:
                raise UserError(f"On {self.prompt.where}, a tool's result {error}.") from None
            context, history = self.trajectory.next_context(
                self.last_call, self.reply, self.history, answers, self.prompt.tools, images
            )
            if self.encoder.max_tokens and len(context.ids) >= self.encoder.max_tokens:
                self.finish_reason = "length"
            else:
                self.context, self.history = context, history
                self.messages += answers
                (self.uniforms,) = draw_uniforms((*self.seed, turns), 1, len(self.uniforms))

    def fail(self, error: str) -> None:
        """End the episode unscored. If it never began, its prompt is its only row."""
        if not self.rows:
            text, ids, images = self.context.text, self.context.ids, self.context.images
            self.trajectory.rows.append(Row(text, len(ids), images, "", text, ids))
        self.finish_reason, self.error = "error", error

    def samples(self, **columns: Any) -> Iterator[Sample]:
        """One sample for each row. They share the episode's scores, and those further columns that are not None."""
        columns |= {"prompt_id": self.prompt.row, "answer": self.prompt.answer, "source": self.prompt.source or None}
        columns["policy_version"] = self.policy_version
        columns = {name: value for name, value in columns.items() if value is not None} | self.scores
        scores = iter(columns.pop("scores_by_token", ()))  # one for each of `completion_ids`
        calls = json.dumps(self.trajectory.described()) if self.agent_text is not None else None
        for row in self.rows:
            sampled = [call.sampled for call in row.calls]
            own = {
                "input_ids": row.ids,
                "prompt_len": row.prompt_len,
                "loss_mask": row.per_token([[True] * len(x.ids) for x in sampled], False),
                "evictions": row.evictions,
                "image_files": row.images,
                "role": self.role,
                "finish_reason": self.finish_reason or None,
                "prompt": row.prompt,
                "completion": "\n".join(call.completion for call in row.calls),
            }
            by_call: dict[str, list[Any]] = {
                "logprobs": [x.logprobs for x in sampled],  # a supervised conversation has none
                "kept_counts": [x.support_sizes for x in sampled],
                "allowed_sets": [x.allowed_sets for x in sampled],
                "scores_by_token": [list(islice(scores, len(x.ids))) for x in sampled],
            }
            for name, values in by_call.items():
                if any(values):
                    own[name] = row.per_token(values, b"" if name == "allowed_sets" else 0)
            if calls and row is self.rows[0]:
                own["calls"] = calls
            yield Sample.from_columns(columns | own)
