"""Sending JSON through the OpenAI and Anthropic SDKs, which are built alike.

Requests go through `client.post`, as the SDKs advise for fields that they do not know. That keeps
a client's authentication and routing (Azure, Bedrock, Vertex), and skips its typed layer, which
refuses other servers' options and walks the whole history on every turn.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import json
import os
import re
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

import ciel
from ciel.runtime import ChatRequest, ToolSpec
from ciel_models import _dialects
from ciel_models._base import SdkPackage, SdkProvider, WholeReply
from ciel_models._failures import NO_KEY
from ciel_models._media import IMAGE_TYPES, MB, PDF, MediaLimits
from ciel_models._messages import Json
from ciel_models._output import may_call_tools

OPENAI_MEDIA = MediaLimits(
    types=IMAGE_TYPES | {PDF}, images=1_500, pdf_bytes=50 * MB * 4 / 3, total_bytes=500 * MB
)
DONE: Json = {"type": "[DONE]"}

_OPENAI_HOSTS = (".openai.com", ".azure.com")
_has_structured_output = re.compile(
    r"(ft:)?(gpt-(4o(?!-2024-05)|4\.[1-9]|[5-9])|o1(?!-mini|-preview)|o[3-9])"
    r"(?!.*(audio|search|realtime|-chat))"
).match


class RestProvider(SdkProvider):
    """A provider that posts to one path."""

    _path: ClassVar[str]
    _post_options: ClassVar[Json] = {}

    @property
    def _sdk(self) -> Any:
        return importlib.import_module(self._package.module)

    def _checked_client(self, client: Any) -> Any:
        packages = {kind.__module__.partition(".")[0] for kind in type(client).__mro__}
        is_async = inspect.iscoroutinefunction(getattr(client, "post", None))
        if not is_async or self._package.module not in packages:
            raise ciel.ConfigError(
                f"{type(self).__name__} takes an async client of the {self._package.module} "
                f"package (their names start with Async), not {type(client).__name__}."
            )
        return client

    async def _send(self, client: Any, body: Json) -> Json:
        reply: Json = await self._post(client, body)
        return reply

    async def _send_streamed(self, client: Any, body: Json) -> AsyncGenerator[Json | WholeReply]:
        streamed = {"stream": True, "stream_cls": self._stream_class()}
        async with await self._post(client, {**body, "stream": True}, **streamed) as events:
            if whole := await _whole_reply(events.response):
                yield whole
                return
            async for event in events:
                yield event
            if getattr(events, "is_done", False):
                yield DONE

    def _stream_class(self) -> Any:
        return self._sdk.AsyncStream[object]

    async def _post(self, client: Any, body: Json, **streamed: Any) -> Any:
        options = {**self._post_options, "headers": dict(body.pop("extra_headers", {}))}
        if "timeout" in body:
            options["timeout"] = body.pop("timeout")
        if not (self._borrowed or self._build or self._given_key()):
            options["headers"] = {"Authorization": self._sdk.omit, **options["headers"]}
        return await client.post(self._path, body=body, cast_to=object, options=options, **streamed)

    def _withheld_headers(self, variable: str, *others: str) -> Json:
        """What the SDK would add from the environment, which goes only with a key from there."""
        if self._api_key is None:
            return {}
        lines = os.environ.get(variable, "").split("\n")
        names = [line.partition(":")[0].strip() for line in lines if ":" in line]
        withheld = dict.fromkeys([*names, *others], self._sdk.omit)
        key = self._given_key()
        return {
            name: f"Bearer {key}" if key and name.lower() == "authorization" else omit
            for name, omit in withheld.items()
        }


class OpenAISdkProvider(RestProvider):
    """What the two providers on the OpenAI SDK share."""

    vendor = "openai"
    _package = SdkPackage(
        module="openai",
        extra="openai",
        key_variables=("OPENAI_API_KEY",),
        url_variable="OPENAI_BASE_URL",
    )
    # Without this, the SDK may fall back on OPENAI_ADMIN_KEY.
    _post_options: ClassVar[Json] = {"security": {"bearer_auth": True}}

    @property
    def _is_openai(self) -> bool:
        """Whether the server is OpenAI's own or Azure's, as far as is known yet."""
        return self._host is None or self._host.endswith(_OPENAI_HOSTS)

    def _takes_output(self, request: ChatRequest, schema: Json) -> bool:
        if self._is_openai:
            is_able = _has_structured_output(request.model or "")
            return bool(is_able) and _dialects.openai_output(schema) is not None
        # Elsewhere, a grammar for the answer often rules every tool call out, without an error.
        return not may_call_tools(request)

    def _new_client(self, key: str) -> Any:
        from ciel_models._connections import http_client

        return self._sdk.AsyncOpenAI(
            http_client=http_client(self._sdk.DefaultAsyncHttpx2Client),
            base_url=self._base_url,
            api_key=key or NO_KEY,
            max_retries=0,
            default_headers=self._withheld_headers(
                "OPENAI_CUSTOM_HEADERS", "OpenAI-Organization", "OpenAI-Project"
            ),
        )


def output_format(output: ToolSpec) -> Json:
    """Return the fields that describe an answer, which both of OpenAI's APIs take."""
    exact = _dialects.openai_output(output.parameters)
    schema = exact or _dialects.general(output.parameters)
    return {"name": output.name, "schema": schema, "strict": exact is not None}


async def _whole_reply(response: Any) -> WholeReply | None:
    if response.headers.get("content-type", "").startswith("application/json"):
        with contextlib.suppress(ValueError):  # Some servers label a stream so.
            return WholeReply(json.loads(await response.aread()))
    return None
