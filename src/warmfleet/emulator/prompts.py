"""A prompt as tokens, and its tokens as the blocks that a prefix cache knows them by."""

import re
from dataclasses import dataclass

BLOCK_TOKENS = 64  # vLLM's default

_TOKEN = re.compile(r"(\w{1,8}|[^\w\s])")
_MEDIA_TOKENS = 1000  # whatever its size


@dataclass(frozen=True, slots=True)
class Media:
    """A part of a message that is not text."""

    checksum: int


Prompt = list[str | list[int] | Media]  # its pieces: text, token ids or media


def tokens_of(prompt: Prompt, enough: int) -> list[object]:
    """Stops reading once it has `enough`, so that a huge prompt is refused quickly."""
    tokens: list[object] = []
    for piece in prompt:
        if isinstance(piece, str):
            tokens += _TOKEN.split(piece, enough)[1::2]  # findall cannot be told to stop
        elif isinstance(piece, Media):
            tokens += [hex(piece.checksum)] * _MEDIA_TOKENS
        else:
            tokens += piece
        if len(tokens) >= enough:
            break
    return tokens


def blocks_of(tokens: list[object], salt: str) -> tuple[int, ...]:
    """An id for each full block, which depends on the salt and on every token up to its end."""
    blocks, block = [], hash(salt)
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block = hash((block, *tokens[end - BLOCK_TOKENS : end]))
        blocks.append(block)
    return tuple(blocks)
