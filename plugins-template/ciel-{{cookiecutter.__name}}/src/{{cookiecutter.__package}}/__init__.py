"""A Ciel toolset that counts the words of a text, and signs it."""

import hmac
import re
from collections import Counter
from typing import Annotated

import ciel
from pydantic import BaseModel, Field, SecretStr

__all__ = ["Settings", "WordCount", "count_words", "sign_text", "toolset"]


class Settings(ciel.Settings):
    """Each tenant has its own. A `SecretStr` is masked wherever it turns up in a result."""

    ignored_words: frozenset[str] = frozenset()
    signing_key: SecretStr | None = None


toolset = ciel.Toolset(
    "{{ cookiecutter.__name }}",
    description="Count the words of a text, and sign it.",
    settings=Settings,
)


class WordCount(BaseModel):
    total: int
    most_frequent: dict[str, int]


# The model reads the docstring and the hints. It never sees `settings`, which Ciel fills in.
@toolset.tool(read_only=True)
def count_words(
    text: str, top: Annotated[int, Field(ge=1, le=100)] = 3, *, settings: Settings
) -> WordCount:
    """Count the words of a text, and list the most frequent.

    Args:
        text: The text, in any language that puts spaces between words.
        top: How many of the most frequent words to list.
    """
    words = re.findall(r"\w+(?:'\w+)*", text.lower())
    ignored = {word.lower() for word in settings.ignored_words}
    counts = Counter(word for word in words if word not in ignored)
    return WordCount(total=len(words), most_frequent=dict(counts.most_common(top)))


@toolset.tool(read_only=True)
def sign_text(text: str, *, settings: Settings) -> str:
    """Sign a text with HMAC-SHA256, so that its receiver can tell that it is unchanged.

    Args:
        text: The exact text to sign.
    """
    if settings.signing_key is None:
        raise ciel.ToolError("Nothing can be signed until the operator sets signing_key.")
    key = settings.signing_key.get_secret_value()
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()
