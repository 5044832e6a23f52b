"""A model's tokenizer with its special tokens and chat template, read from transformers' files."""

import datetime
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from kerasft._internal import disk
from kerasft._internal.errors import InputError
from kerasft._internal.files import read_json, read_text
from kerasft.data import media, tokenizer_files
from kerasft.data.chats.edges import Edges
from kerasft.data.chats.template import OTHER_TEMPLATE, Template
from kerasft.data.control_tokens import ControlTokens
from kerasft.data.framing import Framing, framing_of
from kerasft.data.pictures import views
from kerasft.data.pictures.files import ProcessorFiles
from kerasft.data.pictures.processor import Processor
from kerasft.data.sources.base import BadRowError
from kerasft.data.tokenizer_files import USERS_TOKENS, Extras

_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized", "special")
_DEFAULT_TEMPLATE = Path(__file__).parent / "chats" / "default.jinja"
# One date for the whole process, so that a template gives the same ids across midnight.
_TODAY = datetime.date.today()


class Tokenizer:
    """Turns text into ids by `tokenizer.json`. A model from a preset has one as `.tokenizer`.

    Attributes:
        chat_template: The Jinja source, or `None`. Set it before loading data, and training,
            generation and the export all follow.
        date: The day that a template is told it is. A resumed run keeps its own.
        context_length: The positions that the model was made for, if known.

    Example:
        ids = model.tokenizer.encode("Hello")
        model.tokenizer.decode(ids)
    """

    def __init__(
        self,
        definition: Mapping[str, Any],
        special_tokens: Mapping[str, str],
        chat_template: str | None = None,
        context_length: int | None = None,
    ) -> None:
        self.chat_template, self.date = chat_template, _TODAY
        # What messages call a template, by its source.
        self._template_names = {chat_template: "The model's chat template"}
        # Each is kept with what it was made from.
        self._chats: dict[object, tuple[Template, Edges]] = {}
        self._controls: tuple[object, ControlTokens] | None = None
        self.context_length = context_length
        # The model that uses it decides this, wherever its files came from.
        self.framing = Framing()
        self._special_tokens = dict(special_tokens)
        # Those that were given to `add_tokens`, which keep their meaning in any text.
        self._users_tokens: list[str] = []
        self._extras, self._processor_files = Extras(), ProcessorFiles()
        whole = _build({**definition, "truncation": None, "padding": None})
        probe = whole.encode("a")
        leading = [*probe.special_tokens_mask, 0].index(0)
        self._start_ids: list[int] = probe.ids[:leading]
        # What transformers puts after a plain text.
        trailing = [*probe.special_tokens_mask[leading:][::-1], 0].index(0)
        self.trailing_ids: list[int] = probe.ids[len(probe.ids) - trailing :]
        # A post-processor would add tokens and trim the offsets that place a reply's tokens.
        self._post_processor = definition.get("post_processor")
        self._backend = _build({**json.loads(whole.to_str()), "post_processor": None})

    @classmethod
    def from_files(
        cls, find: tokenizer_files.Find, model_config: Mapping[str, Any]
    ) -> "Tokenizer | None":
        """Reads the files that `find` locates by name. Gives `None` without `tokenizer.json`."""
        path = find("tokenizer.json")
        return cls.from_definition(read_json(path), path, find, model_config) if path else None

    @classmethod
    def from_definition(
        cls,
        definition: Mapping[str, Any],
        path: Path,
        find: tokenizer_files.Find,
        model_config: Mapping[str, Any],
    ) -> "Tokenizer":
        """`definition` is what `tokenizer.json` would hold, and was made from `path`."""
        extras = Extras.read(find, path.parent)
        config, template = extras.config, extras.templates.get("default")
        special = {name: _content(config[name]) for name in _SPECIAL if config.get(name)}
        context = model_config.get("max_position_embeddings", model_config.get("n_positions"))
        try:
            tokenizer = cls(definition, special, template, context)
        except _DefinitionError as error:
            raise InputError(f"{path} is not a tokenizer: {error}. Fetch it again.") from None
        tokenizer._take_added_tokens(config, path.parent)
        tokenizer._take_special_ids(model_config)
        tokenizer.framing = framing_of(model_config)
        tokenizer._extras, tokenizer._users_tokens = extras, list(config.get(USERS_TOKENS, ()))
        return tokenizer

    @classmethod
    def from_texts(
        cls, texts: Mapping[str, str], model_config: Mapping[str, Any]
    ) -> "Tokenizer | None":
        with disk.temporary_folder() as folder:
            tokenizer_files.write(folder, texts)
            return cls.from_folder(folder, model_config)

    @classmethod
    def from_folder(cls, folder: Path, model_config: Mapping[str, Any]) -> "Tokenizer | None":
        """One that `save` wrote."""

        def find(name: str) -> Path | None:
            return path if (path := folder / name).is_file() else None

        if tokenizer := cls.from_files(find, model_config):
            tokenizer.read_processor(find)
        return tokenizer

    def read_processor(self, find: tokenizer_files.Find) -> None:
        """That of a model that sees pictures. It may have the only copy of the chat template."""
        if (files := ProcessorFiles.read(find)).kind:
            self._processor_files = files
            if not self.chat_template and (found := find("chat_template.json")):
                source = read_json(found).get("chat_template")
                self.use_template(source, "The model's chat template")

    @property
    def sees_pictures(self) -> bool:
        return bool(self._processor_files.texts) or self.framing.has_senses

    @functools.cached_property
    def processor(self) -> Processor:
        if not (kind := self._processor_files.kind):
            raise BadRowError(f"there is a picture.\nExpected text: {media.TEXT_ALONE}.")
        made = kind(self._processor_files.settings, self._extras.named_tokens())
        listed = self._added_tokens()
        if missing := [token for token in made.spelled.values() if token not in listed]:
            raise InputError(
                f"The tokenizer lacks {missing[0]}, which a picture needs. Use the model's own."
            )
        return made

    def configure_pictures(self, **settings: Any) -> None:
        """Changes settings of `preprocessor_config.json`. Call it before loading data.

        Training, generation and the export all follow.

        Example:
            model.tokenizer.configure_pictures(do_image_splitting=False)
        """
        if self.framing.has_senses:
            raise InputError(f"Unified-IO 2 has no setting for {', '.join(settings)}. Drop it.")
        if not self.sees_pictures:
            raise InputError(
                f"This model takes no pictures, so it has no setting for {', '.join(settings)}."
            )
        self._processor_files = self._processor_files.changed(settings)
        vars(self).pop("processor", None)

    def as_json(self) -> dict[str, Any]:
        """For another process."""
        config = {"max_position_embeddings": self.context_length}
        config["decoder_start_token_id"] = getattr(self.framing, "start_id", None)
        config["model_type"] = getattr(self.framing, "model_type", None)
        own = {"texts": self.texts(), "config": config | {"is_encoder_decoder": True}}
        return own | {
            "date": str(self.date),
            "name": self.template_name,
            "is": repr(self.identity()),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Tokenizer":
        tokenizer = cls.from_texts(content["texts"], content["config"])
        assert tokenizer
        tokenizer.date = datetime.date.fromisoformat(content["date"])
        tokenizer.use_template(tokenizer.chat_template, content["name"])
        if repr(tokenizer.identity()) != content["is"]:
            raise InputError("The tokenizer's files do not give the same tokenizer again.")
        return tokenizer

    def _take_added_tokens(self, config: Mapping[str, Any], folder: Path) -> None:
        """Adds the tokens that only `tokenizer_config.json` lists, as transformers does."""
        listed = self._added_tokens()
        declared = {
            int(key): entry for key, entry in config.get("added_tokens_decoder", {}).items()
        }
        for token_id, entry in sorted(declared.items()):
            if (content := entry["content"]) not in listed:
                options = {name: entry[name] for name in _MATCHING if name in entry}
                self._backend.add_tokens([tokenizers.AddedToken(content, **options)])
            if (found := self._backend.token_to_id(content)) != token_id:
                raise InputError(
                    f"In {folder}, {content!r} has id {token_id} in tokenizer_config.json, but "
                    f"{found} by tokenizer.json. Save the tokenizer again with transformers."
                )
        for name in ("additional_special_tokens", "extra_special_tokens"):
            extra = config.get(name, [])
            self.register([*map(_content, extra.values() if isinstance(extra, dict) else extra)])

    def _take_special_ids(self, model_config: Mapping[str, Any]) -> None:
        """Fills in the tokens that older repositories name only by id, in `config.json`."""
        for name in ("bos_token", "eos_token"):
            ids = as_ids(model_config.get(f"{name}_id"))
            if ids and (token := self._backend.id_to_token(ids[0])):
                self._special_tokens.setdefault(name, token)
        # transformers matches a special token in text whether or not tokenizer.json lists it.
        self.register(list(self._special_tokens.values()))

    def save(self, folder: Path) -> None:
        tokenizer_files.write(folder, self.texts())

    def texts(self) -> dict[str, str]:
        """Its files in transformers' format, by name."""
        definition = {**json.loads(self._backend.to_str()), "post_processor": self._post_processor}
        config: dict[str, Any] = {
            "model_input_names": ["input_ids", "attention_mask"],
            **self._extras.settings(definition),
            "add_bos_token": bool(self._start_ids),
            "clean_up_tokenization_spaces": False,
            **self._special_tokens,
        }
        if self._users_tokens:
            config[USERS_TOKENS] = self._users_tokens
        if self.context_length:
            config["model_max_length"] = self.context_length
        return (
            self._extras.texts(self._has_own_templates)
            | dict(self._processor_files.texts)
            | {
                "tokenizer.json": json.dumps(definition, ensure_ascii=False),
                "tokenizer_config.json": json.dumps(config, indent=2, ensure_ascii=False) + "\n",
            }
            | ({"chat_template.jinja": self.chat_template} if self.chat_template else {})
        )

    @property
    def vocabulary_size(self) -> int:
        return int(max(self._backend.get_vocab().values())) + 1

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, with the start token or the end token that the model expects."""
        return self.with_ends(self._backend.encode(text).ids)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of these ids, with any special tokens written out, a picture's only once."""
        ids = [int(token_id) for token_id in token_ids]
        for start, stop, view in [*views.runs(ids)][::-1] if min(ids, default=0) < 0 else ():
            ids[start:stop] = [view.token_id] if view else []
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def with_start(self, token_ids: list[int]) -> list[int]:
        has_start = token_ids[: len(self._start_ids)] == self._start_ids
        return token_ids if has_start else self._start_ids + token_ids

    def with_ends(self, token_ids: list[int]) -> list[int]:
        closed = self.framing.closed(
            token_ids, lambda: self._backend.token_to_id(self.end_of_text())
        )
        return self.with_start(closed)

    def padding_id(self) -> int:
        """As in TRL, a tokenizer that has no padding token takes its end token for one."""
        token = self._special_tokens.setdefault("pad_token", self.end_of_text())
        return int(self._backend.token_to_id(token))

    @property
    def unknown_id(self) -> int | None:
        token = self._special_tokens.get("unk_token")
        return self._backend.token_to_id(token) if token else None

    @property
    def backend(self) -> Any:
        """The library's tokenizer, which adds nothing. A batch uses every core, without the GIL."""
        return self._backend

    @property
    def lacks_characters(self) -> bool:
        """Whether some text comes out as the unknown token."""
        return self.unknown_id in self._backend.encode("\U00013000\U0001f9ec").ids

    def controls(self) -> ControlTokens:
        """The tokens that only a template may write: the special ones, and any others it uses."""
        added = self._backend.get_added_tokens_decoder().values()
        key = self.chat_template, len(added), len(self._users_tokens), self.framing
        if not self._controls or self._controls[0] != key:
            tokens, markup = set(self._special_tokens.values()), set[str]()
            if self.framing.has_turns:
                tokens |= {token.content for token in added if token.special}
            for _, edges in self.all_chats():
                tokens |= {token for token in edges.own if not token.strip().isalnum()}
                markup |= edges.markup
            markup -= set(self._special_tokens.values())
            controls = ControlTokens(self._backend, tokens - set(self._users_tokens), markup)
            self._controls = key, controls
        return self._controls[1]

    def identity(self) -> list[Any]:
        """Changes whenever the ids of any example would."""
        digest = hashlib.sha256(self._backend.to_str().encode()).hexdigest()
        date = self.shows_date and str(self.date)
        ends = self._start_ids, repr(self.framing)
        templates = self.chat_template, self._tools_template
        return [
            digest,
            ends,
            sorted(self._special_tokens.items()),
            self._users_tokens,
            templates,
            date,
            self.sees_pictures,
        ]

    def add_tokens(self, tokens: Sequence[str]) -> list[int]:
        """Gives their ids, whether or not they are new. In any text, each is then that token."""
        self._users_tokens = list(dict.fromkeys([*self._users_tokens, *tokens]))
        return self.register(tokens)

    def size_with(self, tokens: Sequence[str]) -> int:
        """The vocabulary's, if those tokens were added."""
        return self.vocabulary_size + sum(self._backend.token_to_id(t) is None for t in set(tokens))

    def register(self, tokens: Sequence[str]) -> list[int]:
        """As `add_tokens`, for the model's own special tokens, which a user's text cannot spell."""
        listed = self._added_tokens()
        new = [token for token in tokens if token not in listed]
        if not self.framing.has_turns:
            # They are text here, and a T5's replies are decoded without the special tokens.
            self._backend.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in new])
        else:
            self._backend.add_special_tokens(new)
        return [self._backend.token_to_id(token) for token in tokens]

    def require_within(self, other: "Tokenizer", owner: str) -> None:
        """Each of its tokens must have the same id in the other."""
        theirs = other.backend.get_vocab()
        for token, own in sorted(self._backend.get_vocab().items(), key=lambda pair: pair[1]):
            if theirs.get(token) != own:
                raise InputError(
                    f"The token {token!r} is number {own:,} for this model, and "
                    f"{theirs.get(token, 'unknown')} for {owner}. Choose two models that have "
                    "one tokenizer, such as two sizes of a family."
                )

    def added_ids(self) -> set[int]:
        return set(self._added_tokens().values())

    def _added_tokens(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items()}

    def use_template(self, source: str | None, name: str) -> None:
        self.chat_template, self._template_names[source] = source, name

    def use_default_template(self) -> None:
        start = self.decode(self._start_ids) if self._start_ids else ""
        start = start and f"{{{{ {json.dumps(start, ensure_ascii=False)} -}}}}\n"
        self.use_template(start + read_text(_DEFAULT_TEMPLATE), "The default chat template")

    @property
    def template_name(self) -> str:
        return self._template_names.get(self.chat_template, "The chat template")

    @property
    def shows_date(self) -> bool:
        return "strftime_now" in f"{self.chat_template}{self._tools_template}"

    @property
    def _has_own_templates(self) -> bool:
        """A template that the user sets replaces all of the model's."""
        return self.chat_template == self._extras.templates.get("default")

    @property
    def _tools_template(self) -> str | None:
        return self._extras.templates.get("tool_use") if self._has_own_templates else None

    def all_chats(self) -> list[tuple[Template, Edges]]:
        has_tools = [False, True] if self._tools_template else [False]
        return [*map(self.chats, has_tools)] if self.chat_template else []

    def chats(self, has_tools: bool = False) -> tuple[Template, Edges]:
        """As in transformers, a chat with tools takes the template named `tool_use`, if any."""
        if not self.chat_template:
            raise BadRowError(
                "This model has no chat template (in Python, model.tokenizer.chat_template), so "
                f"it cannot take messages.\n{OTHER_TEMPLATE}"
            )
        source = (has_tools and self._tools_template) or self.chat_template
        special, tokens = self._special_tokens, self._added_tokens()
        if (key := (source, self.date, len(tokens))) not in self._chats:
            template = Template(source, self.template_name, special, self.date)
            self._chats[key] = template, Edges(template, tokens, special.get("eos_token", ""))
        return self._chats[key]

    def end_of_text(self) -> str:
        if "eos_token" not in self._special_tokens:
            raise InputError(
                "The tokenizer has no end token, so the model could not learn to stop. "
                "Set eos_token in tokenizer_config.json."
            )
        return self._special_tokens["eos_token"]

    def before_text(self) -> str:
        """The start token that its own files name, or else the token that ends the text before."""
        named = self._extras.config.get("bos_token")
        return _content(named) if named else self.decode(self._start_ids[:1]) or self.end_of_text()

    def end_ids(self) -> list[int]:
        """The tokens that examples end with, and that therefore stop generation."""
        tokens = [self._special_tokens.get("eos_token")]
        tokens += [edges.end_of_turn for _, edges in self.all_chats()]
        return [self._backend.token_to_id(token) for token in dict.fromkeys(tokens) if token]


def as_ids(value: int | Sequence[int] | None) -> list[int]:
    """A config's `eos_token_id` and the like, which may be one id, several or none."""
    ids = [value] if isinstance(value, int) else value or []
    return [token_id for token_id in ids if token_id >= 0]


def _content(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


class _DefinitionError(InputError):
    pass


def _build(definition: Mapping[str, Any]) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # The library raises nothing narrower.
        raise _DefinitionError(str(error)) from None
