"""A real model calls a function for a tenant. Run it with `make demo`.

MODEL chooses the model: `local` needs no key, `openai:NAME` needs OPENAI_API_KEY.
"""

import os
import sys

import ciel

# Each tenant has thermometers of its own.
READINGS = {"acme": {"lima": 21, "oslo": -3}, "globex": {"lima": 19}}


@ciel.tool(read_only=True)
def get_weather(city: str, ctx: ciel.Context) -> dict[str, object]:
    """Get the current weather in a city."""
    readings = READINGS[ctx.tenant_id]
    name = city.partition(",")[0].lower()
    if name not in readings:
        raise ciel.ToolError(f"No reading for {city}. There are: {', '.join(readings)}.")
    return {"city": city, "temperature_celsius": readings[name]}


question = "What is the weather in Lima?"
print(f"question  {question} (tenant acme)", flush=True)
try:
    with ciel.Agent(model=os.environ.get("MODEL", "local"), tools=[get_weather]) as agent:
        response = agent.run(question, tenant_id="acme")
except ciel.CielError as error:
    sys.exit(f"error     {error}")

for message in response.messages:
    for call in message.tool_calls:
        print(f"call      {call.name}({call.arguments})")
    if message.role == "tool":
        print(f"result    {message.content}")
print(f"answer    {response.text}")
