"""OpenAI's agents library with a sub-agent, then a summary on Anthropic's client, then a structured verdict."""

import anthropic
import openai
from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    ModelSettings,
    Runner,
    function_tool,
    set_default_openai_client,
)
from pydantic import BaseModel


class Verdict(BaseModel):
    good: bool


async def solve(prompt, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
    set_default_openai_client(client)
    helper = Agent(name="helper", instructions="Help.", model="policy", model_settings=ModelSettings(max_tokens=4))

    @function_tool
    async def add(a: bool, b: bool) -> str:
        """Ask the helper."""
        try:
            return (await Runner.run(helper, f"{a} and {b}", max_turns=2)).final_output
        except MaxTurnsExceeded:
            return "no idea"

    lead = Agent(name="lead", tools=[add], model="policy", model_settings=ModelSettings(tool_choice="required"))
    try:
        story = Runner.run_streamed(lead, prompt, max_turns=3)
        async for _ in story.stream_events():
            pass
        said = story.final_output
    except (MaxTurnsExceeded, ModelBehaviorError):
        said = "nothing"
    summary = anthropic.Anthropic(base_url=base_url, api_key=api_key).messages.create(
        model="policy", max_tokens=5, system="Sum up.", messages=[{"role": "user", "content": f"It said {said}"}]
    )
    messages = [{"role": "user", "content": f"{summary.content[-1].text}?"}]
    verdict = await client.chat.completions.parse(model="policy", messages=messages, response_format=Verdict)
    return len(said) + summary.usage.output_tokens + verdict.choices[0].message.parsed.good
