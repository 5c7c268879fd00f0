"""The three APIs with their real clients, and the tokens that their calls leave behind."""

import base64
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import torch

from flatgrpo.agents import endpoint
from flatgrpo.engine import make_engine
from flatgrpo.model import loading

import chatty
import dialects
import pictured
import textbook
import tiny
from served import Script, talk

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
ADD = {"name": "add", "description": "Add.", "parameters": NUMBERS}
TOOLS = [{"type": "function", "function": ADD}]
QUESTION = {"role": "user", "content": "q"}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return chatty.write_config(tmp_path_factory.mktemp("endpoint"))


def load(config, *flags):
    return chatty.load_task(config, "--chat.tools", "[]", "--infer.max_new_tokens", 200, *flags)


@pytest.fixture(scope="module")
def task(config):
    return load(config)


def ask(clients, *messages, **options):
    return clients.chat.create(**{"model": "m", "messages": list(messages or [QUESTION])} | options)


def chat_loop(clients, stream):
    messages = [QUESTION]
    while True:
        if stream:
            options = dict(
                model="m", messages=messages, tools=[{"type": "function", "function": ADD | {"strict": True}}]
            )
            with clients.chat.stream(**options, stream_options={"include_usage": True}) as events:
                response = events.get_final_completion()
        else:
            response = ask(clients, *messages, tools=TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content, response.usage.prompt_tokens, response.usage.completion_tokens
        assert response.choices[0].finish_reason == "tool_calls" and message.content is None
        messages.append(message.model_dump())
        for call in message.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


def messages_loop(clients, stream):
    options = dict(model="m", messages=[QUESTION], tools=[{"name": "add", "input_schema": NUMBERS}])
    while True:
        counted = clients.anthropic.messages.count_tokens(**options).input_tokens
        if stream:
            with clients.anthropic.messages.stream(max_tokens=64_000, **options) as events:
                response = events.get_final_message()
        else:
            response = clients.anthropic.messages.create(max_tokens=64_000, **options)
        assert counted == response.usage.input_tokens
        if response.stop_reason == "end_turn":
            return response.content[-1].text, counted, response.usage.output_tokens
        calls = [block for block in response.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": str(sum(x.input.values()))} for x in calls]
        options["messages"] += [
            {"role": "assistant", "content": response.content},
            {"role": "user", "content": results},
        ]


def responses_loop(clients, stream, by_id=False):
    options = dict(model="m", input=[QUESTION], tools=[{"type": "function"} | ADD])
    while True:
        if stream:
            with clients.openai.responses.stream(**options) as events:
                response = events.get_final_response()
        else:
            response = clients.openai.responses.create(**options)
        type(response).model_validate(response.model_dump())
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text, response.usage.input_tokens, response.usage.output_tokens
        results = [
            {"type": "function_call_output", "call_id": x.call_id, "output": str(sum(json.loads(x.arguments).values()))}
            for x in calls
        ]
        if by_id:
            options |= dict(input=results, previous_response_id=response.id)
        else:
            options["input"] += [*response.output, *results]


def stored_responses_loop(clients, stream):
    return responses_loop(clients, stream, by_id=True)


LOOPS = [chat_loop, messages_loop, responses_loop, stored_responses_loop]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_tool_loop_is_one_row_of_the_sampled_tokens(task, loop, stream):
    """The call is spaced as no template would, and "ab" is sampled as two tokens."""
    engine = Script(task.tokenizer, [chatty.CALL * 2 + "</s>", chatty.CALL + "</s>", ["a", "b</s>"]])
    episode = talk(task, engine, lambda clients: loop(clients, stream))
    (row,) = episode.rows
    result = "\ntool:3</s>"
    assert task.tokenizer.decode(row.ids) == (
        f"<s>[add]user:q</s>\nassistant:{chatty.CALL * 2}</s>{result * 2}\nassistant:"
        f"{chatty.CALL}</s>{result}\nassistant:ab</s>"
    )
    assert episode.result == ("ab", len(row.ids) - 3, 3)
    assert [call["parent"] for call in episode.calls] == [None, 1, 2]


DIALECTS = {
    "qwen": (
        dialects.QWEN,
        "Hm.\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n"
        "</function>\n</tool_call><|im_end|>",
        "So.\n</think>\n\nthree<|im_end|>",
    ),
    "glm": (
        dialects.GLM,
        "\n<think>Hm.</think>\n<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call><|observation|>",
        "\n<think>So.</think>\nthree<|user|>",
    ),
    "llama": (dialects.LLAMA, '{"name":"add","parameters":{"a":1,"b":2}}<|eot_id|>', "three<|eot_id|>"),
    "harmony": (
        dialects.HARMONY,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=functions.add<|channel|>commentary json"
        '<|message|>{"a": 1, "b": 2}<|call|>',
        "<|channel|>final<|message|>three<|return|>",
    ),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_every_syntax_stays_in_one_row_with_its_reasoning_apart(tmp_path, name):
    template, *turns = DIALECTS[name]
    task = dialects.load(tmp_path, template, "--chat.tools", "[]")
    for loop in LOOPS[:3]:
        episode = talk(task, Script(task.tokenizer, turns), lambda clients: loop(clients, False))  # noqa: B023
        assert episode.result[0] == "three" and len(episode.rows) == 1, episode.calls


@pytest.mark.parametrize("name", DIALECTS)
def test_forced_output_is_what_the_template_writes(tmp_path, name):
    template, call, answer = DIALECTS[name]
    task = dialects.load(tmp_path, template, "--chat.tools", "[]")
    if name == "llama":
        call = call.replace(":", ": ").replace(",", ", ")
    call = call.replace("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "")
    call, answer = (text.removeprefix("\n") for text in (call, answer))

    def agent(clients):
        forced = ask(clients, tools=TOOLS, tool_choice="required").choices[0].message.tool_calls[0].function
        as_json = ask(clients, response_format={"type": "json_object"}).choices[0].message
        return json.loads(forced.arguments), as_json.content

    episode = talk(task, Script(task.tokenizer, [call, answer.replace("three", '{"x": [1]}')]), agent)
    assert episode.result == ({"a": 1, "b": 2}, '{"x": [1]}')


@pytest.mark.parametrize(("flags", "rows"), [([], 2), (["--chat.preserve_thinking_between_tool_calls"], 1)])
def test_reasoning_that_the_agent_drops_is_not_shown_to_the_model(tmp_path, flags, rows):
    template, *turns = DIALECTS["qwen"]
    task = dialects.load(tmp_path, template, "--chat.tools", "[]", *flags)

    def agent(clients):
        message = ask(clients, tools=TOOLS).choices[0].message
        sent = {"role": "assistant", "tool_calls": message.tool_calls}
        ask(
            clients,
            QUESTION,
            sent,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"},
            tools=TOOLS,
        )
        return message.reasoning_content

    episode = talk(task, engine := Script(task.tokenizer, turns), agent)
    assert episode.result == "Hm." and len(episode.rows) == rows and ("Hm." in engine.requests[1]) == (rows == 1)


def test_branches_summaries_and_edits_start_rows_and_say_why(task):
    def agent(clients):
        def then(text, reply="ab"):
            return QUESTION, {"role": "assistant", "content": reply}, {"role": "user", "content": text}

        ask(clients)
        ask(clients, *then("left"))
        ask(clients, *then("right"))
        ask(clients, *then("left", reply="edited"))
        ask(clients, *then("other"), model="critic")
        ask(clients, tools=TOOLS, temperature=0.1, seed=3, max_tokens=999)
        ask(clients)

    episode = talk(task, Script(task.tokenizer, [["a", "b</s>"], *["x</s>"] * 6]), agent)
    assert [(call["parent"], call["why"]) for call in episode.calls] == [
        (None, "it is the first call"),
        (1, ""),
        (1, "call 2 has continued call 1 in another way"),
        (
            None,
            r"after 24 characters it has 'edited</s>\nuser:left</s>\nassistant:', "
            r"where call 1 has 'ab</s>\nuser:left</s>\nassistant:x</s>'",
        ),
        (1, "it names another model than call 1"),
        (
            None,
            r"after 3 characters it has '[add]user:q</s>\nassistant:', "
            r"where call 1 has 'user:q</s>\nassistant:ab</s>\nuser:left</s'",
        ),
        (None, "it asks the same as call 1"),
    ]
    assert episode.calls[5]["overridden"] == [
        "temperature 0.1 became 0.9",
        "seed is ignored",
        "max_tokens 999 became 200",
    ]
    first, branch = episode.rows[:2]
    assert branch.ids[: first.calls[0].end] == first.ids[: first.calls[0].end] and len(branch.calls) == 1


def test_n_stop_and_max_tokens_shape_the_reply(task):
    def agent(clients):
        several = ask(clients, n=2, stop="!", max_completion_tokens=4)
        stopped = clients.anthropic.messages.create(model="m", max_tokens=9, messages=[QUESTION], stop_sequences=["!"])
        begun = ask(clients, QUESTION, {"role": "assistant", "content": "So"}).choices[0].message.content
        uncalled = ask(clients, tools=TOOLS, tool_choice="none").choices[0].message
        assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("no", "stop_sequence", "!")
        assert begun == " on" and (uncalled.content, uncalled.tool_calls) == (chatty.CALL, None)
        assert [model.id for client in (clients.openai, clients.anthropic) for model in client.models.list()] == [
            "tiny"
        ] * 2
        return [(x.message.content, x.finish_reason) for x in several.choices], several.usage.completion_tokens

    episode = talk(task, Script(task.tokenizer, ["hi!x", "12345", "no!", " on</s>", chatty.CALL + "</s>"]), agent)
    assert episode.result == ([("hi", "stop"), ("1234", "length")], 7)
    assert [call["wrote"] for call in episode.calls[:2]] == ["hi!", "1234"]


def test_a_retry_gets_the_first_attempts_reply_and_an_equal_call_its_own(task):
    def agent(clients):
        hasty = clients.openai.with_options(timeout=0.3, max_retries=5)
        replies = [hasty.chat.completions.create(model="m", messages=[QUESTION])]
        with pytest.raises(openai.APITimeoutError):  # then the agent itself tries again
            ask(clients, timeout=0.1)
        time.sleep(0.1)
        return [reply.choices[0].message.content for reply in (*replies, ask(clients), ask(clients))]

    episode = talk(task, Script(task.tokenizer, ["1</s>", "2</s>", "3</s>"], pause=0.5), agent)
    assert episode.result == ["1", "2", "3"] and len(episode.rows) == 3


def test_keep_alives_hold_a_client_past_its_timeout(task, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.02)

    def agent(clients):
        options = dict(model="m", messages=[QUESTION], timeout=1)
        with clients.anthropic.messages.stream(max_tokens=9, **options) as events:
            return events.get_final_text(), clients.chat.create(**options).choices[0].message.content

    assert talk(task, Script(task.tokenizer, ["1</s>", "2</s>"], pause=1.2), agent).result == ("1", "2")


def post(clients, path, body, **headers):
    connection = http.client.HTTPConnection(clients.origin.removeprefix("http://"), timeout=20)
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", f"/v1{path}", body, {"authorization": f"Bearer {clients.key}"} | headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())["error"]["message"]


def image(url):
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}],
    }


def test_bad_requests_get_a_4xx_that_says_why_and_leave_nothing(task):
    good = {"model": "m", "messages": [QUESTION]}
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{oh"}}]}
    cases = [
        ("/chat/completions", b"{", "malformed"),
        ("/chat/completions", b"[" * 100_000, "malformed"),
        ("/chat/completions", [], "malformed"),
        ("/chat/completions", {}, "messages"),
        ("/chat/completions", good | {"messages": []}, "messages"),
        ("/chat/completions", good | {"messages": [{"content": "x"}]}, '"role"'),
        ("/chat/completions", good | {"messages": [{"role": "pirate", "content": "x"}]}, "pirate"),
        ("/chat/completions", good | {"messages": [QUESTION, calling, QUESTION]}, "arguments of add"),
        ("/chat/completions", good | {"messages": [image("data:image/png;base64,AAAA")]}, "takes none"),
        ("/chat/completions", good | {"max_tokens": 0}, "max_tokens"),
        ("/chat/completions", good | {"n": 9}, "agent.max_calls"),
        ("/chat/completions", good | {"stop": [""]}, "stop"),
        ("/chat/completions", good | {"tools": [{"type": "web_search"}]}, "tools"),
        ("/chat/completions", good | {"tool_choice": "required"}, "none of the request's tools"),
        ("/chat/completions", good | {"response_format": {"type": "yaml"}}, "response_format"),
        (
            "/chat/completions",
            good | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "cannot be enforced",
        ),
        ("/messages", good | {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "not text"),
        ("/messages", good | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("/responses", {"model": "m"}, "'input'"),
        ("/responses", {"input": "q", "previous_response_id": "resp_1"}, "not found"),
        ("/responses", {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
    ]

    def agent(clients):
        for path, body, cause in cases:
            status, message = post(clients, path, body)
            assert status == 400 and cause in message, (body, message)
        assert post(clients, "/embeddings", good)[0] == 404
        assert post(clients, "/chat/completions", b"", **{"content-length": str(10**10)})[0] == 413
        assert post(clients, "/chat/completions", good, authorization="Bearer sk-other")[0] == 401
        with pytest.raises(anthropic.AuthenticationError):
            clients.anthropic.with_options(api_key="other").messages.create(max_tokens=1, **good)
        for length in (2048, 10**7):
            long = good | {"messages": [{"role": "user", "content": "x" * length}]}
            with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as caught:
                clients.chat.create(**long)
            assert caught.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            clients.anthropic.messages.create(max_tokens=1, stream=True, **long)
        half = good | {"messages": [{"role": "user", "content": "half \ud83d"}]}
        connection = http.client.HTTPConnection(clients.origin.removeprefix("http://"))
        connection.request("POST", "/v1/chat/completions", json.dumps(half), {"x-api-key": clients.key})
        return json.loads(connection.getresponse().read())["choices"][0]["message"]["content"]

    episode = talk(task, Script(task.tokenizer, ["fine</s>"]), agent, max_calls=8)
    assert episode.result == "fine" and len(episode.calls) == 1


def test_a_template_without_tools_is_refused_with_the_way_out(config, tmp_path):
    (tmp_path / "plain.jinja").write_text(tiny.TEMPLATE)
    task = load(config, "--chat.template", tmp_path / "plain.jinja")
    with pytest.raises(openai.BadRequestError, match=r"Set chat\.template"):
        talk(task, Script(task.tokenizer, []), lambda clients: ask(clients, tools=TOOLS))


def test_a_template_that_writes_no_calls_keeps_them_as_text_and_keys_stay_hidden(config, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "private-123456")
    plain = (
        "Call with <tool_call>."
        + dialects.LISTED
        + "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    )
    (tmp_path / "plain.jinja").write_text(plain + "{{ 'assistant:' if add_generation_prompt }}")
    task = load(config, "--chat.template", tmp_path / "plain.jinja")
    engine = Script(task.tokenizer, [chatty.CALL + "</s>", "3</s>", "no</s>"])

    def agent(clients):
        chat_loop(clients, False)
        ask(clients, {"role": "user", "content": "env says private-123456"})

    assert [len(row.calls) for row in talk(task, engine, agent).rows] == [2, 1] and "(hidden)" in engine.requests[2]


def real_engine(task):
    model = loading.load_model(task.config.model.name, torch.float32, tiny.CPU)
    return make_engine(model, task.tokenizer, task.config.infer, task.config.compaction)


def test_a_return_from_a_sub_agent_and_a_branch_prefill_only_their_new_tokens(config):
    task = load(config, "--infer.max_new_tokens", 1, "--infer.temperature", 0.01)
    engine, long = real_engine(task), {"role": "user", "content": "x" * 600}

    def agent(clients):
        reply = ask(clients, long).choices[0].message
        ask(clients, {"role": "user", "content": "a sub-agent"})
        engine.take_metrics()
        for text in ("left", "right"):
            ask(clients, long, reply, {"role": "user", "content": text})
        return engine.take_metrics()["prefill_tokens"]

    assert talk(task, engine, agent).result < 2 * (30 + 16)  # a branch shares whole pages
    assert not engine.prefixes.by_owner and not engine.sessions and len(engine.cache.ref_counts) == 2


def test_parallel_calls_draw_the_same_tokens_in_any_order_and_an_unfinished_one_is_dropped(config):
    task = load(config, "--infer.max_new_tokens", 1500)
    engine, questions = real_engine(task), [{"role": "user", "content": text} for text in "abcdef"]

    def agent(clients, order):
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda question: ask(clients, question, max_tokens=6), order))
        endless = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 90_000}}}
        with pytest.raises(openai.APITimeoutError):
            ask(clients, response_format=endless, timeout=0.1)

    first, second = (talk(task, engine, lambda c: agent(c, order)) for order in (questions, questions[::-1]))  # noqa: B023
    assert sorted(row.ids for row in first.rows) == sorted(row.ids for row in second.rows) and len(first.rows) == 6
    assert not engine.busy and not engine.prefixes.by_owner


def test_images_of_all_three_apis_reach_the_model_and_no_path_is_opened(tmp_path):
    folder = pictured.save("qwen3_vl", tmp_path / "model")
    task = chatty.load_task(tiny.write_config(tmp_path, folder), "--infer.max_new_tokens", 3)
    files = [pictured.picture(seed) for seed in range(2)]
    one, two = (base64.b64encode(file).decode() for file in files)
    (tmp_path / "secret.png").write_bytes(files[0])

    def agent(clients):
        reply = ask(clients, image(f"data:image/png;base64,{one}")).choices[0].message
        ask(clients, image(f"data:image/png;base64,{one}"), reply, image(f"data:image/png;base64,{two}"))
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": one}}
        asked = {"role": "user", "content": [block, {"type": "text", "text": "?"}]}
        clients.anthropic.messages.create(model="m", max_tokens=3, messages=[asked])
        parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{one}", "detail": "auto"}]
        asked = {"role": "user", "content": [*parts, {"type": "input_text", "text": "?"}]}
        clients.openai.responses.create(model="m", input=[asked])
        for url in (str(tmp_path / "secret.png"), (tmp_path / "secret.png").as_uri(), "data:image/png;base64,AAAA"):
            with pytest.raises(openai.BadRequestError, match="image"):
                ask(clients, image(url))

    rows = talk(task, real_engine(task), agent).rows
    assert [row.images for row in rows] == [(files[0],), tuple(files), (files[0],), (files[0],)]
    model = textbook.load(folder)
    for row in rows:
        assert len(row.images) == 2 or row.ids[: row.prompt_len] == pictured.prompt(folder, files[:1], "?")
        pixels = task.encoder.processor().inputs(row.ids[: row.prompt_len], row.images)
        expected = textbook.logprobs(model, row.ids, pixels=pixels)[row.prompt_len :]
        assert row.calls[0].sampled.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
