"""Talk with a model, which streams its replies. Greedy unless --temperature is given.

Each line of standard input is a turn, and /help lists the commands. It runs on one host only.
Pictures go with the first turn. A Unified-IO 2 has no history, and gets them with each.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kerasft._internal.errors import InputError, suggest
from kerasft._internal.notices import count, notify, warn
from kerasft.cli import keyboard, replying
from kerasft.cli.parsing import OWN
from kerasft.recipes.values import Prompt, setting

if TYPE_CHECKING:
    from kerasft.generation.conversation import Conversation, Turn

_COMMANDS = ("/clear", "/exit", "/help")
_HELP = "/clear forgets the history, /exit or Ctrl-D leaves, and Ctrl-C stops a reply."
_ONE_HOST = (
    "chat runs on one host, since only one can read what is typed. Leave out --distributed and "
    "--coordinator, or use `kerasft generate`, which runs on several."
)


@dataclass(frozen=True)
class Arguments(replying.Arguments):
    system: str | None = setting(OWN, Prompt, "TEXT", "a system prompt, which /clear keeps")


def run(arguments: Arguments) -> None:
    if arguments.given.get("distributed") or arguments.given.get("coordinator"):
        raise InputError(_ONE_HOST)
    chat = _Chat(arguments)
    if chat.is_interactive:
        notify(_HELP)
    for number, line in enumerate(keyboard.lines(), 1):
        if line.rstrip() == "/exit":
            break
        try:
            chat.take(line)
        except InputError as error:
            # A script's later turns would build on the one that is missing.
            if not chat.is_interactive:
                raise InputError(f"Standard input, line {number}: {error}") from None
            warn(f"error: {error}")


class _Chat:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self.is_interactive = arguments, keyboard.is_interactive()
        replying.require_utf8("--system", arguments.system or "")
        self._setup = setup = replying.Setup(arguments)
        from kerasft.distribution import hosts
        from kerasft.generation.conversation import Conversation
        from kerasft.generation.generator import Memory

        if hosts.several():  # A TPU pod's hosts join with no flag.
            raise InputError(_ONE_HOST)
        self._conversation: Conversation | None = None
        if not setup.has_senses:
            self._conversation = Conversation(
                setup.tokenizer,
                setup.preset.spec,
                arguments.system,
                arguments.max_new_tokens,
                arguments.chat_template_kwargs,
            )
        elif arguments.system is not None:
            raise InputError("Unified-IO 2 has no system prompt. Drop --system.")
        setup.check("Hi")
        # Whether the history has the turn with the pictures.
        self._has_begun = False
        self._model, self._sampling = setup.load_model(), setup.sampling
        self._memory, self._was_stopped = Memory(), False

    def take(self, line: str) -> None:
        word = line.rstrip()
        if word == "/clear":
            if self._conversation:
                self._conversation.clear()
            self._has_begun = False
            notify("The history is cleared.")
        elif word == "/help":
            notify(_HELP)
        elif re.fullmatch(r"/[A-Za-z?]+", word):
            hint = suggest(word, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
            raise InputError(f"{word} is not a command.{hint} To send it, put a space before it.")
        elif word:
            replying.require_utf8("This message", line)
            if self._conversation:
                self._answer(self._conversation, line)
            else:
                self._setup.show(line, *self._setup.replies(self._model, [line]))

    def _answer(self, conversation: "Conversation", text: str) -> None:
        content = text if self._has_begun else self._setup.media.content(text)
        with keyboard.noting_interrupts() as interrupts:
            turn = conversation.ask(content)
            ending, reply = self._arguments.stop_strings or (), ""
            stream = self._model._stream(*turn, self._sampling, ending, self._memory)
            for piece in stream:
                if interrupts:
                    break
                reply += piece
                if not self._arguments.json:
                    print(replying.printable(piece), end="", flush=True)
            print(replying.as_json(text, reply) if self._arguments.json else "", flush=True)
            if reply or not interrupts:
                conversation.add(content, reply)
                self._has_begun = True
        if interrupts:
            self._report_stop(reply)
        elif stream.is_cut:
            self._report_cut(turn, conversation.context)
        self._was_stopped = bool(interrupts)

    def _report_stop(self, reply: str) -> None:
        # Otherwise a long file of turns would take a Ctrl-C for each.
        if self._was_stopped and not self.is_interactive:
            raise KeyboardInterrupt
        kept = "keeps the reply so far" if reply else "leaves out that turn"
        more = "" if self.is_interactive else " Ctrl-C in the next reply too ends the chat."
        notify(f"Stopped. The history {kept}.{more}")

    def _report_cut(self, turn: "Turn", context: int | None) -> None:
        cause = "Raise --max-new-tokens for longer ones."
        if turn.limit < self._arguments.max_new_tokens:
            cause = f"The model's context of {context:,} is full."
        warn(f"The reply was cut at {count(turn.limit, 'token')}. {cause}")
