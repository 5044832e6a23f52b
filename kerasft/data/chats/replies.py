"""Renders a chat with an unedited template, and finds the characters that the model must write."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kerasft.data.chats import anchors
from kerasft.data.chats.anchors import Anchor
from kerasft.data.chats.edges import FOLLOWING, Edges, shared_length
from kerasft.data.chats.messages import Chat, Message
from kerasft.data.chats.template import ANSWERED, OTHER_TEMPLATE, REPLY, Template
from kerasft.data.fields import as_json
from kerasft.data.sources.base import BadRowError

Span = tuple[int, int]

# What can become of a chat's text. Each completes "The template ... in 3 chats".
_FOLDED = "has no system turn, so its text went into the first user turn"
_CHANGED = "changes the text of a prompt"


class Reply(NamedTuple):
    # Where the text before it ends. Between there and its start is only what the template wrote.
    earliest: int
    before: Anchor | None
    # With its end. There are several if tools' results come inside it.
    spans: list[Span]


class Rendering:
    """Making one raises `BadRowError` if a part of the chat is lost or cannot be placed.

    Attributes:
        text: What the template writes.
        replies: The trained ones, by their turns.
        is_open: Whether the template gave the last of those no end.
        lost: What the template left out of a trained reply, by its turn.
        notes: What the template did to the chat that the user should know.
    """

    def __init__(self, chat: Chat, template: Template, edges: Edges) -> None:
        self._template, self._edges, self._chat = template, edges, template.fitted(chat)
        self.notes = set() if self._chat is chat else {_FOLDED}
        self.lost: dict[int, str] = {}
        # The user's number for a message, less ours.
        self._shift = len(chat.messages) - len(self._chat.messages)
        if not template.shows_calls and any(message.calls for message in chat.messages):
            raise self._fault("cannot show a tool call")
        template.require_shown(chat)
        self.text = template.render(self._chat)
        self._anchors = self._find_anchors()
        self.is_open, done = False, 0
        self.replies: dict[int, Reply] = {}
        for turn, run, before, limit in self._runs():
            start = self._start(turn, run, before)
            stop, self.is_open = self._stop(turn, run, start, limit)
            if stop > limit or start < done:
                raise self._fault(f"mixes {self._named(turn)} with another")
            reply = Reply(max(before.at if before else 0, done), before, [])
            self.replies.setdefault(turn, reply).spans.append((start, done := stop))

    def end_of_prompt(self, turn: int) -> int:
        """How far the text before a reply agrees with how the template asks for it."""
        reply = self.replies[turn]
        return min(self._agreement(turn, reply.before, prompting=True), reply.spans[0][0])

    def _fault(self, fault: str) -> BadRowError:
        return BadRowError(f"{self._template.name} {fault}.\n{OTHER_TEMPLATE}")

    def _named(self, turn: int) -> str:
        return f"message {turn + self._shift} ({self._chat.messages[turn].role})"

    def _find_anchors(self) -> list[Anchor]:
        """Templates look for switches in system turns, and some test user turns for equality."""
        messages = self._chat.messages
        bare = {turn for turn, message in enumerate(messages) if message.role == "system"}
        for _ in range(2):
            self._marked, pieces = anchors.marked(self._chat, bare)
            found = anchors.find(self.text, self._template.render(self._marked), pieces)
            if found is not None:
                self._check_bare(bare)
                return self._checked(found, pieces)
            times = collections.Counter(turn.content for turn in messages if turn.role == "user")
            bare |= {n for n, m in enumerate(messages) if m.role == "user" and times[m.content] > 1}
        raise self._fault("rewrites this chat, so its replies cannot be told from its prompts")

    def _check_bare(self, turns: set[int]) -> None:
        for turn in turns:
            message = self._chat.messages[turn]
            if not all(self._shows(text.strip()) for text in message.texts):
                if turn or message.role != "system":
                    raise self._fault(f"leaves out {self._named(turn)}")
                self.notes.add(_CHANGED)

    def _checked(self, found: list[Anchor], pieces: list[anchors.Piece]) -> list[Anchor]:
        """Each piece's first place. A tool's name comes again with its result."""
        text, messages, first = self.text, self._chat.messages, dict[int, Anchor]()
        for anchor in found:
            piece = anchor.piece
            is_repeat = first.setdefault(anchor.number, anchor) is not anchor
            if not is_repeat and text.startswith(piece.text, anchor.start):
                continue
            if piece.kind == "reasoning":
                self._lose(piece.turn, "reasoning")
            elif piece.kind == "text" and messages[piece.turn].trained:
                raise self._fault(f"rewrites or repeats {self._named(piece.turn)}")
            elif not self._shows(piece.text):
                self.notes.add(_CHANGED)
        for piece in (piece for number, piece in enumerate(pieces) if number not in first):
            if piece.kind == "reasoning":
                self._lose(piece.turn, "reasoning")
            elif piece.kind == "text" and messages[piece.turn].calls:
                self._lose(piece.turn, "text beside the tool call")
            else:
                what = "a tool call of " if piece.kind == "call" else ""
                raise self._fault(f"leaves out {what}{self._named(piece.turn)}")
        return list(first.values())

    def _lose(self, turn: int, part: str) -> None:
        """A turn that is not trained is only ever read, and is then written just so."""
        if self._chat.messages[turn].trained:
            self.lost.setdefault(turn, part)

    def _shows(self, text: str) -> bool:
        return text in self.text or as_json(text)[1:-1] in self.text

    def _runs(self) -> Iterator[tuple[int, Sequence[Anchor], Anchor | None, int]]:
        """Each trained turn's pieces, the anchor before them, and where the next text starts.

        An empty reply has no pieces. A turn has two runs if tools' results come inside it.
        """
        messages, before, done = self._chat.messages, None, -1
        runs = [list(run) for _, run in itertools.groupby(self._anchors, lambda a: a.piece.turn)]
        starts = [*(run[0].start for run in runs), len(self.text)]
        anchored = {run[0].piece.turn for run in runs}
        for index, run in enumerate([*runs, []]):
            turn = run[0].piece.turn if run else len(messages)
            for empty in range(done + 1, turn):
                if messages[empty].trained and empty not in anchored:
                    yield empty, (), before, starts[index]
            if run and messages[turn].trained:
                yield turn, run, before, starts[index + 1]
            before, done = run[-1] if run else None, max(done, turn)

    def _start(self, turn: int, run: Sequence[Anchor], before: Anchor | None) -> int:
        if not run or run[0].piece.kind == "call":
            start = self._opening(turn, before)
            return min(start, run[0].start) if run else start
        first, content = run[0], self._chat.messages[turn].content
        offset, start = first.piece.offset, first.start
        # The content may be there whole, with the tags around its reasoning.
        lead = content[: max(offset, 0)].lstrip()
        if offset >= 0 and self.text.endswith(lead, 0, start) and self._is_whole(turn, first):
            offset, start = offset - len(lead), start - len(lead)
        elif first.piece.kind == "reasoning":
            return min(self._agreement(turn, before, prompting=True), start)
        if spaces := offset - len(content[:offset].rstrip()):
            # The template may have trimmed these, and have white space of its own.
            start = min(max(self._opening(turn, before), start - spaces), start)
        if self._chat.tools and self.text.endswith(self._edges.choice, 0, start):
            start -= len(self._edges.choice)
        return start

    def _is_whole(self, turn: int, first: Anchor) -> bool:
        rest = self._chat.messages[turn].content[first.piece.offset :].rstrip()
        return self.text.startswith(rest, first.start)

    def _opening(self, turn: int, before: Anchor | None) -> int:
        """Where a plain reply would start, in this turn's place."""
        asked_again = any(message.role == "user" for message in self._chat.messages[turn:])
        return self._agreement(turn, before, *(ANSWERED, FOLLOWING)[: 1 + asked_again])

    def _stop(self, turn: int, run: Sequence[Anchor], start: int, limit: int) -> tuple[int, bool]:
        """Where the reply stops, and whether it has no end."""
        text, closing, last = self.text, self._edges.closing, run[-1] if run else None
        if last and last.piece.kind == "call":
            # The turn stops where a chat that ended with it would.
            stop = self._agreement(turn + 1, last)
            inside = [end.end() for end in closing.finditer(text, last.at, stop)]
            if inside and not text[inside[-1] : stop].strip():
                return inside[-1], False
            if end := closing.match(text, stop):
                return end.end(), False
            return (inside[-1], False) if inside else (len(text[:stop].rstrip()), True)
        stop = min(last.stop, limit) if last else start
        if last and last.piece.kind == "reasoning":
            end = closing.search(text, last.at, limit)
        else:
            end = closing.match(text, stop)
        if end:
            return end.end(), False
        content = self._chat.messages[turn].content
        if last and last.piece.offset >= 0:
            rest = content[last.piece.offset + len(last.piece.text) :]
        else:
            rest = "" if last else content
        return stop + len(rest) * text.startswith(rest, stop), True

    def _agreement(
        self, end: int, anchor: Anchor | None, *more: Message, prompting: bool = False
    ) -> int:
        """How far past an anchor the text agrees with that of `messages[:end]` and `more`.

        Only the turns that the anchor's depends on are rendered, so a long chat stays cheap.
        """
        messages, first = self._marked.messages, anchor.piece.turn if anchor else 0
        while first and messages[first].role == "tool":
            first -= 1
        context = [message for message in messages[: min(first, 1)] if message.role == "system"]
        if first and messages[first].role != "user":
            context += [message for message in messages[:first] if message.role == "user"][-1:]
        window = self._marked._replace(messages=(*context, *messages[first:end], *more))
        other = self._template.render(window, prompting)
        if anchor is None:
            return self._reach(0, other)
        _, mark, rest = other.partition(anchors.mark_of(anchor.number))
        reach = self._reach(anchor.at, rest)
        is_exact = self.text.startswith(anchor.piece.text, anchor.start)
        if not mark or (is_exact and reach < anchor.stop):
            raise self._fault(f"gives no way to find the edges of {self._named(anchor.piece.turn)}")
        return reach

    def _reach(self, at: int, marked_text: str) -> int:
        other = anchors.MARKS.sub("", marked_text).partition(REPLY)[0]
        return at + shared_length(self.text[at : at + len(other) + 1], other)
