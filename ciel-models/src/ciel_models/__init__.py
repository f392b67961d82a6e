"""Model providers for Ciel. A vendor's SDK is imported at the first request, and not before.

All four providers take the same options. A client that you pass keeps its SDK's limits and retries,
so give it `max_retries=0`. Pass a function that builds it if you use both `run` and `arun`, or if
your server forks, because each of those has another event loop. If you give an `api_key`, the
organization, project and custom headers in the environment are not sent.

With `strict=True`, a tool that strict mode cannot describe is sent without it, such as one with a
free-form object, an untyped value or a tuple. The vendors' limits on the number and size of strict
schemas are not checked beforehand.

The option `timeout` is a deadline for the whole reply, and keep-alive bytes do not put it off.
After a refusal with a known cause, a request is sent at most 8 times within that deadline, and
never again once some of its text has been streamed.

A provider's `vendor` names it in spans, and its prices are looked up under that name. Ciel derives
it from the server's host name, and you can set it for a gateway.
"""

from ciel_models._anthropic import AnthropicProvider
from ciel_models._compatible import OpenAICompatibleProvider
from ciel_models._gemini import GeminiProvider
from ciel_models._openai import OpenAIProvider

__all__ = ["AnthropicProvider", "GeminiProvider", "OpenAICompatibleProvider", "OpenAIProvider"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # Reprs and pickles name the public module.
