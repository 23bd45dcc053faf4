"""An agent as the OpenAI Agents SDK's users write one. It prints its calls, its kinds of item and its output."""

import asyncio
import json
import sys
from typing import Literal

import agents
import openai
from pydantic import BaseModel

calls = []


class Report(BaseModel):
    city: str
    degrees: int
    sky: Literal["clear", "cloudy", "rain"]


@agents.function_tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    calls.append(city)
    return "It is 17 degrees, with rain."


async def main(url, name, api, thinking):
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=900)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    switch = {"chat_template_kwargs": {"enable_thinking": thinking == "on"}}
    agent = agents.Agent(
        name="Forecaster",
        instructions="You report the weather.",
        model=kind(name, client),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=1000, extra_body=switch),
        tools=[get_weather],
        output_type=Report,
    )
    result = await agents.Runner.run(agent, "What is the weather in Oslo right now?", max_turns=4)
    items = [item.type for item in result.new_items]
    print(json.dumps({"calls": calls, "items": items, "output": result.final_output.model_dump()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
