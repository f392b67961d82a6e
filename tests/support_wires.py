"""Each vendor's format, from the server's side.

A wire words a `Reply` as its vendor would, and reads a request into a transcript that is the same
for all: ("user", text), ("assistant", text), ("call", id, name, arguments), ("result", id, text),
("media", type, bytes), ("signature", text). Reading fails where the vendor would refuse.
"""

import base64
import json
import re

import attrs

import ciel_models
from support_models import KEY, Answer, Received, event_stream

SIGNATURE = base64.urlsafe_b64encode(b"\xfb\xff signed reasoning").decode()
CACHE, THOUGHT = {"cached_tokens": 60, "cache_write_tokens": 30}, {"reasoning_tokens": 15}


@attrs.frozen
class Reply:
    """`calls` are (id, name, arguments).

    Each reply takes 100 tokens, of which 60 are read from the cache and 30 written to it, except on
    Gemini. It gives 20, of which 15 are reasoning. Only a stream shows a `thought`.
    """

    text: str = ""
    calls: tuple = ()
    ending: str | None = None
    signed: bool = False
    thought: str = ""


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def piece(id=None, name=None, arguments=None, index=None, **more):
    """A piece of a call in a Chat Completions stream."""
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}


def chunks(*deltas):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    return Answer(event_stream({"choices": [choice]} for choice in choices) + "data: [DONE]\n\n")


def from_data_url(url):
    kind, data = re.fullmatch("data:(.*);base64,(.*)", url).groups()
    return ("media", kind, base64.b64decode(data))


class Wire:
    suffix = ""
    key_header = "authorization"

    def provider(self, server, **options):
        given = {"base_url": server.url + self.suffix, "api_key": KEY, "default_model": "m-1"}
        return self.provider_class(**given | options)

    def provider_at(self, host, server, model):
        """A provider whose client is set up for `host`. Its transport answers from `server`'s
        script in this process, so nothing is sent anywhere."""
        import httpx2
        import openai

        def respond(sent):
            server.requests.append(Received(sent.url.path, {}, json.loads(sent.content), 0))
            answer = server.answers.pop(0)
            answer = answer(server.requests[-1]) if callable(answer) else answer
            form = "text" if isinstance(answer.body, str) else "json"
            return httpx2.Response(answer.status, **{form: answer.body})

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond), trust_env=False)
        client = openai.AsyncOpenAI(base_url=f"https://{host}/v1", api_key=KEY, http_client=http)
        return self.provider_class(client=client, default_model=model)

    def answer(self, reply):
        def respond(request):
            if request.body.get("stream") or "stream" in request.path:
                return Answer(event_stream(self.events(reply)))
            return Answer(self.whole(reply))

        return respond

    def error(self, status, message):
        return {"error": {"message": message, "type": "some_error", "code": None}}

    def error_event(self):
        return self.error(503, "Overloaded")

    def transcript(self, body):
        entries = list(self.read(body))
        calls, results = ([e[1] for e in entries if e[0] == kind] for kind in ("call", "result"))
        assert calls == results
        assert len(set(calls)) == len(calls)
        assert all(re.fullmatch(self.id_form, call_id) for call_id in calls)
        return entries


class Chat(Wire):
    prefix, suffix, variable = "openai-compatible", "/v1", "OPENAI_API_KEY"
    provider_class = ciel_models.OpenAICompatibleProvider
    id_form = ".{1,40}"
    too_long = "This model's maximum context length is 128000 tokens."

    def client(self, url):
        import openai

        return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def whole(self, reply):
        calls = [
            {"id": id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
            for id, n, a in reply.calls
        ]
        message = {"role": "assistant", "content": reply.text or None, "tool_calls": calls}
        if reply.signed:
            message["reasoning_content"] = SIGNATURE
        reason = {"length": "length", "refusal": "content_filter", None: "stop"}[reply.ending]
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        return {
            "model": "m-1-dated",
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                **usage,
                "prompt_tokens_details": CACHE,
                "completion_tokens_details": THOUGHT,
            },
        }

    def events(self, reply):
        whole = self.whole(reply)
        (choice,) = whole["choices"]
        deltas = [{"reasoning_content": half} for half in halves(SIGNATURE) if reply.signed]
        deltas += [{"reasoning": half} for half in halves(reply.thought) if half]
        deltas += [{"content": half} for half in halves(reply.text)]
        for index, call in enumerate(choice["message"]["tool_calls"]):
            first, rest = halves(call["function"]["arguments"])
            start = {**call, "function": {**call["function"], "arguments": first}}
            pieces = [start, {"function": {"arguments": rest}}]
            deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
        last = {"delta": {}, "finish_reason": choice["finish_reason"]}
        return [*({"choices": [{"delta": d}]} for d in deltas), {**whole, "choices": [last]}]

    def schemas(self, body):
        return {t["function"]["name"]: t["function"]["parameters"] for t in body.get("tools", ())}

    def output_schema(self, body):
        form = body.get("response_format")
        return form and form[form["type"]]["schema"]

    def max_tokens(self, body):
        return body["max_tokens"]

    def read(self, body):
        unanswered = 0
        for message in body["messages"]:
            role, content = message["role"], message["content"]
            assert (role == "tool") == (unanswered > 0)
            if role == "tool":
                unanswered -= 1
                yield ("result", message["tool_call_id"], "" + content)
                continue
            assert role != "assistant" or content or message["tool_calls"]
            if message.get("reasoning_content"):
                yield ("signature", message["reasoning_content"])
            for part in content if isinstance(content, list) else [{"text": content}]:
                if "image_url" in part:
                    yield from_data_url(part["image_url"]["url"])
                elif "file" in part:
                    yield from_data_url(part["file"]["file_data"])
                elif part["text"]:
                    yield (role, part["text"])
            for call in message.get("tool_calls", ()):
                unanswered += 1
                function = call["function"]
                yield ("call", call["id"], function["name"], json.loads(function["arguments"]))


class Responses(Wire):
    prefix, suffix, variable = "openai", "/v1", "OPENAI_API_KEY"
    provider_class = ciel_models.OpenAIProvider
    id_form = "[A-Za-z0-9_-]{1,64}"
    too_long = "Your input exceeds the context window of this model."
    client = Chat.client

    def whole(self, reply):
        output = []
        if reply.signed:
            output += [{"type": "reasoning", "id": "rs_1", "encrypted_content": SIGNATURE}]
        if reply.text:
            part = {"type": "output_text", "text": reply.text}
            output += [{"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}]
        for id, name, arguments in reply.calls:
            call = {"call_id": id, "name": name, "arguments": json.dumps(arguments)}
            output += [{"type": "function_call", "id": f"fc_{id}", **call}]
        reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(reply.ending)
        usage = {"input_tokens": 100, "output_tokens": 20}
        return {
            "model": "m-1-dated",
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": output,
            "usage": {**usage, "input_tokens_details": CACHE, "output_tokens_details": THOUGHT},
        }

    def events(self, reply):
        whole = self.whole(reply)
        summary = {"type": "response.reasoning_summary_text.delta"}
        return [
            *({**summary, "delta": half} for half in halves(reply.thought) if half),
            *({"type": "response.output_text.delta", "delta": half} for half in halves(reply.text)),
            *({"type": "response.output_item.done", "item": item} for item in whole["output"]),
            {"type": f"response.{whole['status']}", "response": whole},
        ]

    def error_event(self):
        return {"type": "error", "code": "server_error", "message": "Overloaded"}

    def schemas(self, body):
        return {tool["name"]: tool["parameters"] for tool in body.get("tools", ())}

    def output_schema(self, body):
        return body.get("text", {}).get("format", {}).get("schema")

    def max_tokens(self, body):
        return body["max_output_tokens"]

    def read(self, body):
        assert body["store"] is False
        if "instructions" in body:
            yield ("system", body["instructions"])
        for item in body["input"]:
            match item.get("type", "message"):
                case "reasoning":
                    yield ("signature", item["encrypted_content"])
                case "function_call":
                    yield ("call", item["call_id"], item["name"], json.loads(item["arguments"]))
                case "function_call_output":
                    yield from self._content(("result", item["call_id"]), item["output"])
                case "message":
                    yield from self._content((item["role"],), item["content"])

    def _content(self, head, content):
        for part in [{"text": content}] if isinstance(content, str) else content:
            url = part.get("image_url") or part.get("file_data")
            yield from_data_url(url) if url else (*head, part["text"])


class Messages(Wire):
    prefix, variable = "anthropic", "ANTHROPIC_API_KEY"
    provider_class = ciel_models.AnthropicProvider
    id_form = "[A-Za-z0-9_-]+"
    too_long = "prompt is too long: 210000 tokens > 200000 maximum"

    def client(self, url):
        import anthropic

        return anthropic.AsyncAnthropic(base_url=url, api_key=KEY, max_retries=0)

    def whole(self, reply):
        thinking = {"type": "thinking", "thinking": reply.thought or "Hm.", "signature": SIGNATURE}
        content = [thinking] * bool(reply.signed or reply.thought)
        content += [{"type": "text", "text": reply.text}] * bool(reply.text)
        content += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in reply.calls]
        reason = {"length": "max_tokens", "refusal": "refusal", None: "end_turn"}[reply.ending]
        usage = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
        usage["output_tokens_details"] = {"thinking_tokens": 15}
        return {
            "model": "m-1-dated",
            "content": content,
            "stop_reason": reason,
            "usage": {**usage, "input_tokens": 10, "output_tokens": 20},
        }

    def events(self, reply):
        whole = self.whole(reply)
        start = {**whole, "content": [], "usage": {**whole["usage"], "output_tokens": 1}}
        events = [{"type": "message_start", "message": {**start, "stop_reason": None}}]
        for index, block in enumerate(whole["content"]):
            texts = {n: block[n] for n in ("text", "thinking", "signature") if n in block}
            empty = block | (dict.fromkeys(texts, "") or {"input": {}})
            events += [{"type": "content_block_start", "index": index, "content_block": empty}]
            for name, text in (texts or {"partial_json": json.dumps(block["input"])}).items():
                kind = "input_json_delta" if name == "partial_json" else f"{name}_delta"
                deltas = [{"type": kind, name: half} for half in halves(text)]
                events += [
                    {"type": "content_block_delta", "index": index, "delta": d} for d in deltas
                ]
            events += [{"type": "content_block_stop", "index": index}, {"type": "ping"}]
        end = {
            "delta": {"stop_reason": whole["stop_reason"]},
            "usage": {"output_tokens": 20, "input_tokens": None},
        }
        return [*events, {"type": "message_delta", **end}, {"type": "message_stop"}]

    def error_event(self):
        return {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}

    def schemas(self, body):
        return {tool["name"]: tool["input_schema"] for tool in body.get("tools", ())}

    def output_schema(self, body):
        return body.get("output_config", {}).get("format", {}).get("schema")

    max_tokens = Chat.max_tokens

    def read(self, body):
        assert body["max_tokens"] > 0
        if "system" in body:
            yield ("system", body["system"])
        for position, message in enumerate(body["messages"]):
            assert message["role"] == ("user", "assistant")[position % 2]
            assert message["content"]
            yield from self._blocks((message["role"],), message["content"], body)

    def _blocks(self, head, blocks, body):
        for block in [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks:
            match block["type"]:
                case "text":
                    assert block["text"].strip()
                    yield (*head, block["text"])
                case "thinking":
                    yield ("signature", block["signature"])
                case "tool_use":
                    assert body["tools"]
                    yield ("call", block["id"], block["name"], block["input"])
                case "tool_reference":
                    yield (*head, block["tool_name"])
                case "tool_result":
                    yield from self._blocks(
                        ("result", block["tool_use_id"]), block["content"], body
                    )
                case _:
                    source = block["source"]
                    yield ("media", source["media_type"], base64.b64decode(source["data"]))


class Gemini(Wire):
    prefix, variable, key_header = "gemini", "GEMINI_API_KEY", "x-goog-api-key"
    provider_class = ciel_models.GeminiProvider
    id_form = ".+"
    too_long = "The input token count (2000000) exceeds the maximum number of tokens allowed."

    def client(self, url):
        from google import genai

        return genai.Client(vertexai=False, api_key=KEY, http_options={"base_url": url})

    def whole(self, reply):
        parts = [{"text": half} for half in halves(reply.text) if half]
        parts += [{"functionCall": {"id": i, "name": n, "args": a}} for i, n, a in reply.calls]
        if reply.signed:
            parts[-len(reply.calls) or -1]["thoughtSignature"] = SIGNATURE
        reason = {"length": "MAX_TOKENS", "refusal": "SAFETY", None: "STOP"}[reply.ending]
        usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60}
        return {
            "modelVersion": "m-1-dated",
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason}],
            "usageMetadata": {**usage, "candidatesTokenCount": 5, "thoughtsTokenCount": 15},
        }

    def events(self, reply):
        whole = self.whole(reply)
        (candidate,) = whole["candidates"]
        parts = [{"text": half, "thought": True} for half in halves(reply.thought) if half]
        parts += candidate.pop("content")["parts"]
        return [*({"candidates": [{"content": {"parts": [part]}}]} for part in parts), whole]

    def error(self, status, message):
        return {"error": {"code": status, "message": message, "status": "SOME_ERROR"}}

    def schemas(self, body):
        functions = [
            f for tool in camel(body).get("tools", ()) for f in tool["functionDeclarations"]
        ]
        return {function["name"]: function["parametersJsonSchema"] for function in functions}

    def output_schema(self, body):
        config = body.get("generationConfig", {})
        assert ("responseJsonSchema" in config) == ("responseMimeType" in config)
        return config.get("responseJsonSchema")

    def max_tokens(self, body):
        return body["generationConfig"]["maxOutputTokens"]

    def read(self, body):
        body = camel(body)
        if "systemInstruction" in body:
            yield ("system", body["systemInstruction"]["parts"][0]["text"])
        unanswered = []
        for content in body["contents"]:
            parts = content["parts"]
            assert parts
            answered = [p["functionResponse"]["name"] for p in parts if "functionResponse" in p]
            assert answered == unanswered
            calls = [part for part in parts if "functionCall" in part]
            assert not calls or calls[0]["thoughtSignature"]
            unanswered = [part["functionCall"]["name"] for part in calls]
            yield from self._parts({"user": "user", "model": "assistant"}[content["role"]], parts)

    def _parts(self, role, parts):
        if text := "".join(part.get("text", "") for part in parts):
            yield (role, text)
        for part in parts:
            if part.get("thoughtSignature") not in (None, "skip_thought_signature_validator"):
                yield ("signature", part["thoughtSignature"])
            if call := part.get("functionCall"):
                yield ("call", call["id"], call["name"], call["args"])
            if result := part.get("functionResponse"):
                yield ("result", result["id"], *result["response"].values())
                yield from self._parts(role, result.get("parts", ()))
            if blob := part.get("inlineData"):
                yield ("media", blob["mimeType"], base64.urlsafe_b64decode(blob["data"]))


def camel(value):
    """Google reads a field under either spelling, and its SDK sends both kinds."""
    if isinstance(value, list):
        return [camel(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {re.sub("_(.)", lambda m: m[1].upper(), name): v for name, v in value.items()}
    opaque = ("args", "response", "parametersJsonSchema")
    return {name: inner if name in opaque else camel(inner) for name, inner in renamed.items()}


CHAT, RESPONSES, MESSAGES, GEMINI = WIRES = Chat(), Responses(), Messages(), Gemini()
MODELS = {
    CHAT: "gpt-5",
    RESPONSES: "gpt-5",
    MESSAGES: "claude-haiku-4-5",
    GEMINI: "gemini-3-flash-preview",
}
