"""From a body's bytes to its text: by byte-order mark, header, meta tag, then detection."""

import codecs
import re
from contextlib import suppress

import webencodings  # type: ignore[import-untyped]

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_COMMENT = re.compile(rb"<!--.*?(?:-->|\Z)", re.DOTALL)
_DECLARATION = re.compile(
    rb"""<(?:meta|\?xml)\s[^<>]*?(?:charset|encoding)\s*=["'\s]*([-\w]+)""", re.IGNORECASE
)
# Statistics mistake short Western text for other scripts, whose words are runs of high bytes.
_NOT_WESTERN = re.compile(
    rb"([\xa1-\xff])(?!\1)[\xa1-\xff]{3}|[\x81-\x83][\x9f-\xff]|[a-z][\xb3\xb9][a-z]"
)
_LEGACY = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8_r"),
    *("cp932", "euc_jp", "gb18030", "big5", "cp949"),
]


def decode(body: bytes, charset: str | None, *, is_markup: bool) -> str | None:
    """The text, or None if the body is binary. Labels mean what they mean to a browser.

    Only markup declares its own charset: JSON or source code may merely quote a meta tag.
    """
    labelled = webencodings.lookup(charset or "")
    wide = body.startswith(_MARKS) or (labelled and labelled.name.startswith("utf-16"))
    if not wide and (b"\0" in body[:1024] or body.startswith(b"%PDF-")):
        return None
    encoding = labelled or (is_markup and _declared(body)) or _detected(body)
    return str(webencodings.decode(body, encoding)[0])  # a byte-order mark overrules `encoding`


def _declared(body: bytes) -> object:
    match = _DECLARATION.search(_COMMENT.sub(b"", body[:8192]))
    encoding = match and webencodings.lookup(match[1].decode())
    # A tag that could be read as ASCII is not in UTF-16, whatever it says.
    return None if encoding and encoding.name.startswith("utf-16") else encoding


def _detected(body: bytes) -> object:
    with suppress(UnicodeDecodeError):
        # Not final: the cap may have cut a character. The last byte may also be a Latin-1 letter.
        text = codecs.getincrementaldecoder("utf-8")().decode(body)
        if body.isascii() or not text.isascii():
            return webencodings.UTF8
    if _NOT_WESTERN.search(body):
        from charset_normalizer import from_bytes

        runs = re.split(rb"[<>]", body[:1_000_000])
        if len(body) > 1_000_000 and len(runs) > 1:
            runs.pop()  # it may end inside a character
        sample = b" ".join(run for run in runs if not run.isascii())
        if best := from_bytes(sample, cp_isolation=_LEGACY, preemptive_behaviour=False).best():
            return webencodings.Encoding(best.encoding, codecs.lookup(best.encoding))
    return "windows-1252"
