"""A chat template, and what a few trial chats show of the input that it needs."""

import datetime
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2

from kerasft._internal.errors import InputError
from kerasft._internal.notices import count
from kerasft.data.chats import sandbox
from kerasft.data.chats.messages import PICTURE, REASONING_KEYS, Call, Chat, Message
from kerasft.data.fields import as_json
from kerasft.data.sources.base import BadRowError

# Digits come through any filter as they are, whether it escapes, trims or changes case.
QUESTION, REPLY, VALUE, _SYSTEM, _NAME, THOUGHT = (f"86409271{number}53" for number in range(6))
ASKED, ANSWERED = Message("user", QUESTION), Message("assistant", REPLY)
CALLED = Message("assistant", "", calls=(Call(f"f{_NAME}", {"key": VALUE}, "call00000"),))
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": f"f{_NAME}", "description": "A tool.", "parameters": _SCHEMA}
TOOLS = [{"type": "function", "function": _FUNCTION}]
REASONED = ANSWERED._replace(reasoning=THOUGHT)
INSTRUCTED = Message("system", _SYSTEM)
_FAULTS = jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError
OTHER_TEMPLATE = "Give a template with --chat-template FILE, or --chat-template default."


class _Style(NamedTuple):
    """How a template wants its messages."""

    content_parts: bool = False
    # Whether a message that only calls tools has an empty content, or none.
    empty_content: bool = True
    string_arguments: bool = False


class Template:
    """`name` begins messages, as in `The model's chat template`.

    Attributes:
        picture_marker: If set, this text stands for a picture, and the template gets no such part.
    """

    def __init__(
        self, source: str, name: str, special_tokens: Mapping[str, str], date: datetime.date
    ) -> None:
        self.name, self.source, self._compiled = name, source, sandbox.compiled(source, name)
        self._variables = {"documents": None, "strftime_now": date.strftime, **special_tokens}
        self._style, self._lead, self.picture_marker = _Style(), tuple[Message, ...](), ""
        # Some templates take only lists of parts, and some demand a system turn.
        for parts, self._lead in itertools.product((False, True), ((), (INSTRUCTED,))):
            self._style = _Style(parts)
            if re.search(
                f"{QUESTION}.*{REPLY}(?!['\"]}}])", self.trial(ASKED, ANSWERED), re.DOTALL
            ):
                break
        else:
            self._style, self._lead = _Style(), ()
        self.shows_calls = self._choose_call_style()

    def _choose_call_style(self) -> bool:
        plain, arguments = self._style, CALLED.calls[0].arguments
        for as_string in False, True:
            fitting = {}
            for empty_content in True, False:
                self._style = _Style(plain.content_parts, empty_content, as_string)
                text = self.trial(ASKED, CALLED, tools=TOOLS)
                # The wrong form comes out encoded twice, or in Python's notation.
                if VALUE in text and f'\\"{VALUE}' not in text and str(arguments) not in text:
                    # The best has the turn's end, and no empty text before the call.
                    fitting[self._style] = -len(text.rpartition(VALUE)[2]), len(text)
            if fitting:
                self._style = min(fitting, key=fitting.__getitem__)
                return True
        self._style = plain
        return False

    @functools.cached_property
    def shows_system(self) -> bool:
        return bool(self._lead) or _SYSTEM in self.trial(INSTRUCTED, ASKED, ANSWERED)

    def learn_pictures(self, placeholder: str, marker: str) -> None:
        """A template that writes no `placeholder` for a picture gets the `marker` in its texts."""
        if not self.picture_marker and placeholder not in self._with_a_picture:
            self.picture_marker = marker

    @functools.cached_property
    def _with_a_picture(self) -> str:
        return self.trial(Message("user", PICTURE + QUESTION, pictures=(None,)))

    @functools.cached_property
    def shows_tools(self) -> bool:
        return _NAME in self.trial(ASKED, ANSWERED, tools=TOOLS)

    @functools.cached_property
    def prompts_as_it_writes(self) -> bool:
        """Whether each reply of a plain chat comes straight after the text that prompts it."""
        turns = ASKED, ANSWERED, ASKED._replace(content=VALUE), ANSWERED
        chats = [turns[:2], turns]
        if self.shows_system and not self._lead:
            chats += [(INSTRUCTED, *chat) for chat in chats]
        return all(
            self.trial(*chat).startswith(self.trial(*chat[:turn], prompting=True) + REPLY)
            for chat in chats
            for turn, message in enumerate(chat)
            if message is ANSWERED
        )

    @functools.cached_property
    def reasons_only_if_told(self) -> bool:
        return not self.has_room_to_reason({}) and self.has_room_to_reason(
            {"enable_thinking": True}
        )

    def has_room_to_reason(self, variables: Mapping[str, Any]) -> bool:
        """Whether a reply with reasoning can follow the prompt, which may have closed that."""
        reply = CALLED._replace(reasoning=THOUGHT) if self.shows_calls else REASONED
        prompt = self.trial(ASKED, prompting=True, variables=variables)
        texts = (self.trial(ASKED, each, variables=variables) for each in (REASONED, reply))
        return any(THOUGHT in text and text.startswith(prompt) for text in texts)

    def require_shown(self, chat: Chat) -> None:
        """A model that never reads these would learn to make up what they say."""
        has_documents = chat.variables and chat.variables.get("documents")
        if chat.tools and not self.shows_tools:
            hidden = "tools' definitions"
        elif has_documents and "documents" not in self.source:
            hidden = "documents"
        else:
            return
        raise BadRowError(
            f"{self.name} does not show the {hidden}.\nRemove them from the data, or move them "
            f"into a message. {OTHER_TEMPLATE}"
        )

    def trial(
        self, *messages: Message, tools: Any = None, prompting: bool = False, variables: Any = None
    ) -> str:
        """The rendering of a made-up chat, or nothing if the template refuses it."""
        try:
            return self.render(Chat(self._lead + messages, tools, variables), prompting)
        except BadRowError:
            return ""

    def fitted(self, chat: Chat) -> Chat:
        """Puts a system turn before the first user's text, if the template would not show it."""
        first, *rest = chat.messages
        if first.role != "system" or self.shows_system:
            return chat
        if not rest or rest[0].role != "user":
            return chat._replace(messages=(first._replace(role="user"), *rest))
        joined = "\n\n".join(filter(None, (first.content, rest[0].content)))
        return chat._replace(messages=(rest[0]._replace(content=joined), *rest[1:]))

    def render(self, chat: Chat, prompting: bool = False) -> str:
        """`prompting` adds what the template writes to ask for a reply."""
        variables = {**self._variables, **(chat.variables or {}), "tools": chat.tools}
        variables["messages"] = [self._spelled(message) for message in chat.messages]
        variables["add_generation_prompt"] = prompting
        try:
            return sandbox.render(self._compiled, variables)
        except (sandbox.LimitError, MemoryError) as error:
            raise InputError(
                f"{self.name} {error or 'runs out of memory'}, for a chat of "
                f"{count(len(chat.messages), 'message')}. {OTHER_TEMPLATE}"
            ) from None
        except (*_FAULTS, RecursionError) as error:
            raise BadRowError(f"{self.name} refuses this chat: {error}\n{OTHER_TEMPLATE}") from None

    def _spelled(self, message: Message) -> dict[str, Any]:
        style = self._style
        if message.pictures and self.picture_marker:
            message = message._replace(content=self.picture_marker.join(message.texts), pictures=())
        content = message.parts if style.content_parts or message.pictures else None
        turn: dict[str, Any] = {"role": message.role, "content": content or message.content}
        if message.labels:
            turn.update(message.labels)
        if message.reasoning:
            turn.update(dict.fromkeys(REASONING_KEYS, message.reasoning))
        if message.calls:
            turn["tool_calls"] = [self._spelled_call(call) for call in message.calls]
            if not message.content and not style.empty_content:
                del turn["content"]
        return turn

    def _spelled_call(self, call: Call) -> dict[str, Any]:
        arguments = as_json(call.arguments) if self._style.string_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
