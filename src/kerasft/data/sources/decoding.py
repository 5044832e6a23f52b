"""Turns a file's bytes into text. Every kind of line end becomes a line feed."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from kerasft.data.sources.parts import Part
from kerasft.errors import InputError
from kerasft.files import marked_encoding

_BLOCK = 2**20
# UTF-8's accented letters, punctuation, emoji and other alphabets' words. Any other of its
# characters, alone, may be a Windows-1252 letter before a quotation mark.
_UTF8_CHARACTER = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f|(?:[\xc2-\xef][\x80-\xbf]{1,2}){2}"
)
_PUNCTUATION = rb"\x85\x91-\x97\xa0\xab\xbb"
# Western languages put such letters among plain ones. Other alphabets have whole words of them.
_OTHER_ALPHABET = re.compile(
    rb"(?!(.)\1\1)[^\x00-\x7f%b]{4}|[\x00\x81\x8d\x8f\x90\x9d]" % _PUNCTUATION
)
_ACCENTED_WORD = re.compile(rb"\w{0,20}[\x80-\xff][\w\x80-\xff]{0,20}")


@contextlib.contextmanager
def decoded(stream: BinaryIO, part: Part) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 become lone surrogates, for which their row is refused."""
    encoding = marked_encoding(stream.read(4)) or _unmarked_encoding(stream, part)
    stream.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    with io.TextIOWrapper(stream, encoding, errors) as text:
        try:
            yield text
        except UnicodeError as error:
            raise InputError(f"{part.name} is damaged ({error}). Save it as UTF-8.") from None


def _unmarked_encoding(stream: BinaryIO, part: Part) -> str:
    stream.seek(0)
    start = stream.read(4096)
    for encoding, high_bytes in ("utf-16-le", start[1::2]), ("utf-16-be", start[::2]):
        if high_bytes.count(0) > len(start) / 4:
            return encoding
    word = other_alphabet = None
    for block in (block for block in _blocks(stream) if not block.isascii()):
        # A file with any character of UTF-8 is UTF-8, perhaps with some bad rows.
        if _has_utf8(block):
            return "utf-8"
        other_alphabet = other_alphabet or _OTHER_ALPHABET.search(block)
        word = word or _ACCENTED_WORD.search(block)
    if other_alphabet:
        raise InputError(
            f"{part.name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    if not word:
        return "utf-8"
    part.notes.append(
        f"{part.name} is not UTF-8, and was read as Windows-1252, with words such as "
        f"{word[0].decode('cp1252')!r}. If that is wrong, save it as UTF-8."
    )
    return "cp1252"


def _has_utf8(block: bytes) -> bool:
    """Whether this is UTF-8, or has too much of it beside its faults for that to be chance."""
    faults = codecs.decode(block, errors="replace").count("\ufffd") - block.count(b"\xef\xbf\xbd")
    return not faults or 4 * len(_UTF8_CHARACTER.findall(block)) >= faults


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    stream.seek(0)
    while block := stream.read(_BLOCK):
        yield block + stream.readline(_BLOCK)
