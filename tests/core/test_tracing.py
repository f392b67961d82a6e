"""Spans. A tracer provider can be set only once, so each run has a process of its own."""

import json
import os
import sys

from support import run

SCRIPT = """
import json, sys, pydantic, ciel
from ciel.testing import ScriptedProvider, tool_call

class Keys(ciel.Settings):
    key: pydantic.SecretStr = "hunter22"

toolset = ciel.Toolset("keys", settings=Keys)

@toolset.tool
def weather(city: str):
    raise ValueError("no key hunter22")

def go():
    model = ScriptedProvider(tool_call("weather", city="Lima"), "Sunny.")
    ciel.Agent(provider=model, model="m", toolsets=[toolset]).run("Hello", tenant_id="acme")

go()
assert "opentelemetry" not in sys.modules
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
with trace.get_tracer("host").start_as_current_span("request"):
    go()
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


def spans(content):
    env = os.environ | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": content}
    return run(sys.executable, "-c", SCRIPT, env=env).stdout


def test_spans_nest_carry_the_tenant_and_hold_no_content():
    text = spans("")
    *steps, agent, host = json.loads(text)
    assert [span["name"] for span in steps] == ["chat m", "execute_tool weather", "chat m"]
    assert {span["parent_id"] for span in steps} == {agent["context"]["span_id"]}
    assert (agent["name"], agent["parent_id"]) == ("invoke_agent", host["context"]["span_id"])
    assert {span["attributes"]["ciel.tenant.id"] for span in (*steps, agent)} == {"acme"}
    assert steps[1]["attributes"]["error.type"] == "failed"
    assert not any(word in text for word in ("Lima", "Hello", "Sunny", "hunter22"))


def test_content_on_request_is_still_masked():
    text = spans("true")
    assert all(word in text for word in ("Lima", "Hello", "Sunny", "[secret]"))
    assert "hunter22" not in text
