"""Who runs a server, in the words of OpenTelemetry's `gen_ai.provider.name`."""

from __future__ import annotations

import re

_BY_HOST = {
    r"openai\.com": "openai",
    r"anthropic\.com": "anthropic",
    r"generativelanguage\.googleapis\.com": "gcp.gemini",
    r"([\w-]+-)?aiplatform(\.[\w.-]+)?\.googleapis\.com": "gcp.vertex_ai",
    r"(openai|cognitiveservices)\.azure\.(com|us|cn)": "azure.ai.openai",
    r"ai\.azure\.com": "azure.ai.inference",
    r"bedrock[\w.-]*\.(amazonaws\.com|api\.aws)": "aws.bedrock",
    r"cohere\.(ai|com)": "cohere",
    r"deepseek\.com": "deepseek",
    r"groq\.com": "groq",
    r"mistral\.ai": "mistral_ai",
    r"perplexity\.ai": "perplexity",
    r"x\.ai": "x_ai",
    r"ml\.cloud\.ibm\.com": "ibm.watsonx.ai",
    # OpenTelemetry has no names for these, so they have those under which their prices are found.
    r"openrouter\.ai": "openrouter",
    r"cerebras\.ai": "cerebras",
    r"fireworks\.ai": "fireworks",
    r"moonshot\.(ai|cn)": "moonshotai",
    r"together\.(ai|xyz)": "together",
}
_BY_CLIENT = {
    "Azure": "azure.ai.openai",
    "Foundry": "azure.ai.inference",
    "Bedrock": "aws.bedrock",
    "Vertex": "gcp.vertex_ai",
}


def vendor_of_host(host: str) -> str | None:
    for domain, vendor in _BY_HOST.items():
        if re.search(rf"(^|\.){domain}$", host):
            return vendor
    return None


def vendor_of_client(client: object) -> str | None:
    """A cloud's client has a class of its own, also when it is pointed at a gateway."""
    if getattr(client, "vertexai", False):
        return "gcp.vertex_ai"
    classes = " ".join(kind.__name__ for kind in type(client).__mro__)
    by_class = next((vendor for word, vendor in _BY_CLIENT.items() if word in classes), None)
    return by_class or vendor_of_host(host_of_client(client))


def host_of_client(client: object) -> str:
    return getattr(getattr(client, "base_url", None), "host", "")
