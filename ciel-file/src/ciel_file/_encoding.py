"""Which encoding a file was saved in."""

import codecs
import re
from contextlib import suppress
from typing import BinaryIO

import attrs

from ciel import ToolError

_SAMPLE_BYTES = 1 << 20
_EVIDENCE_BYTES = 1 << 14
_MARKS = {  # UTF-32 first: its little-endian mark starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LEGACY = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8_r", "cp932", "euc_jp", "gb18030", "big5", "cp949"),
]
# Those that can be decoded from the middle of a file, as paging needs: no shift states.
_PAGEABLE = re.compile(
    r"utf-(8|(16|32)-[lb]e)|ascii|cp\d+|iso8859-\d+|(mac|koi8|euc|gb|big5|shift_jis|tis).*"
)
_DECLARATION = re.compile(rb"""(?:<\?xml|<meta|^#).{0,100}?(?:coding|charset)[=:]["' ]*([-\w]+)""")
# Statistics mistake short Western text for other things, so they are asked only on such a sign.
_NOT_WESTERN = re.compile(
    rb"([\xa1-\xff])(?!\1)[\xa1-\xff]{3}"  # a word in another script
    rb"|[\x81\x8d\x8f\x90\x9d]"  # not in Windows-1252
    rb"|[a-z][\x9a\x9e\xb3\xb9][a-z]"  # Central European letters
)
_CONTROLS = re.compile(rb"[\0-\x06\x0e-\x19]")
# A byte that does not fit the encoding is kept as a surrogate, and shown as Windows would.
_STRAYS = re.compile("[\udc80-\udcff]")


@attrs.frozen
class Encoding:
    """A way from bytes to text and back that loses nothing."""

    name: str
    mark: bytes = b""
    guessed: bool = False

    @property
    def unit(self) -> int:
        """The bytes in a code unit."""
        return len("\n".encode(self.name))

    @property
    def _errors(self) -> str:
        return "surrogateescape" if self.unit == 1 else "surrogatepass"

    def encode(self, text: str) -> bytes:
        return text.encode(self.name, self._errors)

    def decode(self, data: bytes, *, final: bool = True) -> str:
        """Unless `final`, a character that is cut off at the end is left out."""
        try:
            return codecs.getincrementaldecoder(self.name)(self._errors).decode(data, final)
        except UnicodeDecodeError as error:
            if final and error.end == len(data):  # the file was cut off inside a character
                return self.decode(data, final=False) + "\ufffd"
            raise ToolError(f"The file is not valid {self.name}. Give its `encoding`.") from None


def show_strays(text: str) -> str:
    """Replace each byte that did not decode with one character."""
    with suppress(UnicodeEncodeError):
        text.encode()  # fails on a stray, and is far quicker than a search
        return text
    return _STRAYS.sub(lambda m: bytes([ord(m[0]) - 0xDC00]).decode("cp1252", "replace"), text)


def detect(
    file: BinaryIO, path: str, given: str | None = None, *, sample_bytes: int = _SAMPLE_BYTES
) -> Encoding:
    """By byte-order mark, the caller's word, UTF-8, the file's own word, then statistics."""
    file.seek(0)
    sample = file.read(sample_bytes)
    for mark, name in _MARKS.items():
        if sample.startswith(mark):
            return Encoding(name, mark)
    if given:
        if known := _codec(given):
            return Encoding(known)
        raise ToolError(f"{given!r} is not a supported encoding. Try utf-8, cp1252 or utf-16-le.")
    head = sample[:8192]
    if wide := _unmarked_utf16(head):
        return Encoding(wide)
    if _is_binary(head):
        raise ToolError(f"{path!r} is a binary file, not text.")
    if _is_mostly_utf8(sample):
        return Encoding("utf-8")
    return _declared(head) or Encoding(_guess(sample), guessed=True)


def _codec(label: str) -> str | None:
    try:
        name = codecs.lookup(label).name.removesuffix("-sig")
    except (LookupError, ValueError):
        return None
    return name if _PAGEABLE.fullmatch(name) else None


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces, digits and line ends put NULs on one side of the byte pairs."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(len(head) / 40, 4 * min(even, odd)) or len(head) % 2:
        return None
    name = "utf-16-be" if even > odd else "utf-16-le"
    text = codecs.getincrementaldecoder(name)("replace").decode(head)
    if "\ufffd" in text or not "".join(text.split()).isprintable():
        return None
    return name


def _is_binary(head: bytes) -> bool:
    """A stray NUL in good UTF-8, as a crash leaves in a log, does not make it binary."""
    if head.startswith(b"%PDF-") or len(_CONTROLS.findall(head)) > len(head) / 20:
        return True
    return b"\0" in head and bool(_STRAYS.search(Encoding("utf-8").decode(head, final=False)))


def _is_mostly_utf8(sample: bytes) -> bool:
    """Logs mix encodings: a few stray bytes must not spoil the rest."""
    if sample.isascii():
        return True
    text = Encoding("utf-8").decode(sample, final=len(sample) != _SAMPLE_BYTES)
    strays = len(text) - len(text.encode("utf-8", "ignore").decode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return strays <= beyond_ascii / 2


def _declared(head: bytes) -> Encoding | None:
    for line in head[:1024].splitlines():
        if (match := _DECLARATION.search(line)) and (name := _codec(match[1].decode())):
            if name.startswith(("utf", "ascii")):
                return None  # the bytes have shown otherwise
            return Encoding("cp1252" if name == "iso8859-1" else name)
    return None


def _guess(sample: bytes) -> str:
    """Windows-1252, by far the most common, unless another fits clearly better."""
    lines = [line for line in sample.splitlines() if not line.isascii()]
    evidence = b"\n".join(lines)[:_EVIDENCE_BYTES]
    if not _NOT_WESTERN.search(evidence):
        return "cp1252"

    from charset_normalizer import from_bytes

    # The sample may end inside a character of two bytes.
    attempts = [evidence] if len(evidence) < _EVIDENCE_BYTES else [evidence, evidence[:-1]]
    fits = [fit for attempt in attempts for fit in from_bytes(attempt, cp_isolation=_LEGACY)]
    best = min(fits, key=lambda f: (f.chaos, -f.coherence, f.encoding != "cp1252"), default=None)
    return codecs.lookup(best.encoding).name if best else "cp1252"
