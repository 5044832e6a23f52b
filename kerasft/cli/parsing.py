"""Gives each command its flags, through Cyclopts, and turns mistakes in them into plain errors."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Annotated, Any, ClassVar

import cyclopts
from cyclopts.help import ColumnSpec, DefaultFormatter, DescriptionRenderer

from kerasft._internal.errors import InputError, suggest
from kerasft._internal.version import __version__
from kerasft.recipes import other_names
from kerasft.recipes.choosing import read_settings
from kerasft.recipes.settings import FIELDS, HOSTS, QUANTIZING, Settings, flag
from kerasft.recipes.values import Prompt, Setting, Switch, Text, settings_of

READING = (
    *("split", "columns", "encoding", "header", "chat_template", "skip_bad_rows"),
    *("image_processor", "max_length", "packing", "batch_size"),
)
RUNNING = ("base_model", "tokenizer", "dtype", *QUANTIZING, "mesh", "check_memory", *HOSTS)
# The groups of a command's own flags, and of its positional arguments.
OWN, POSITIONAL = "options", "arguments"
_ABOUT_CONFIG = "YAML with these flags' names as keys, such as a run.yaml; flags win"
_CONFIG = Setting("config", Text, None, _ABOUT_CONFIG, OWN, "FILE")
# By default a long flag would be broken in the middle.
_NAMES = ColumnSpec(lambda e: "\n".join(e.all_options) + f" {e.metavar or ''}", no_wrap=True)
_HELP = DefaultFormatter(column_specs=(_NAMES, ColumnSpec(DescriptionRenderer())))


@dataclass(frozen=True)
class Arguments:
    """A command's. Its subclass has a field for each flag that is not one of a run's settings."""

    # The settings that it has flags for, and those of them that it does not require.
    takes: ClassVar[Collection[str]] = ()
    optional: ClassVar[Collection[str]] = ()
    takes_config: ClassVar[bool] = False
    # The settings that were typed as flags, unchecked.
    given: Mapping[str, Any] = field(default_factory=dict)
    config: str | None = None

    @classmethod
    def flags(cls) -> list[Setting]:
        shared = (each for name, each in FIELDS.items() if name in cls.takes)
        found = [s._replace(group="data") if s.name in cls.optional else s for s in shared]
        return [*found, *settings_of(cls).values(), *[_CONFIG] * cls.takes_config]

    def settings(self) -> Settings:
        """A config's other keys do not apply to this command."""
        everything = read_settings(self.given, self.config)
        settings = Settings(**{name: getattr(everything, name) for name in self.takes})
        required = (each.name for each in self.flags() if each.group == "required")
        if missing := [flag(name) for name in required if not getattr(settings, name)]:
            raise InputError(f"This command needs {' and '.join(missing)}.")
        return settings


def spellings(setting: Setting) -> list[str]:
    """A run's switch can be turned off too, which overrides a config."""
    is_negatable = setting.type is Switch and setting.group != OWN
    return [flag(setting.name), *[flag(f"no_{setting.name}")] * is_negatable]


def run(commands: Mapping[str, ModuleType], argv: Sequence[str]) -> int:
    """Each command's module has its help as its docstring, `Arguments` and `run`."""
    name, *words = argv or ["--help"]
    if name not in commands and not name.startswith("-"):
        meant = "sft" if re.fullmatch("train|fit|(fine.?)?tune", name) else name
        hint = suggest(meant, commands) or f" Give one of {', '.join(commands)}."
        raise InputError(f"{name} is not a command.{hint}")
    app = cyclopts.App(
        "kerasft",
        "Fine-tune language models with Keras 3 on JAX.",
        version=f"kerasft {__version__}",
        help_format="plaintext",
        help_formatter=_HELP,
    )
    for order, (each, module) in enumerate(commands.items()):
        app.command(_function(module), name=each, sort_key=order, version_flags=[])
    see = f"See `kerasft {name} --help`." if name in commands else "See `kerasft --help`."
    flags = commands[name].Arguments.flags() if name in commands else []
    known = ["--help", *(each for setting in flags for each in spellings(setting))]
    try:
        function, bound, unused, _ = app.parse_known_args([name, *_with_dashes(words, known, see)])
    except cyclopts.CycloptsError as error:
        error.verbose = False
        raise InputError(f"{error} {see}") from None
    if unused:
        fix = "Put its flag before it, or quote a value that has spaces"
        if unused[0].lower() in ("true", "false"):
            fix = "A switch takes no value: --packing turns one on, and --no-packing off"
        raise InputError(f"{unused[0]!r} belongs to no flag. {fix}. {see}")
    return function(*bound.args, **bound.kwargs) or 0


def _with_dashes(words: Sequence[str], known: Sequence[str], see: str) -> list[str]:
    """Underscores in a flag's name work as dashes. Another tool's flag gets our name for it."""
    found = list(words)
    for index, word in enumerate(words[: [*words, "--"].index("--")]):
        if match := re.fullmatch(r"(--[\w-]+|-[a-gi-zA-Z]\w*)(=.*)?", word, re.DOTALL):
            if (name := match[1].replace("_", "-")) not in known:
                hint = other_names.hint(name.lstrip("-").replace("-", "_"), known, flag)
                raise InputError(f"{match[1]} is not a flag of this command.{hint or f' {see}'}")
            found[index] = name + (match[2] or "")
    return found


def _function(module: ModuleType) -> Any:
    """One with a parameter for each flag. Cyclopts hands on the text, and pydantic checks it."""
    kind: type[Arguments] = module.Arguments
    own = settings_of(kind)

    def command(*positional: Any, **flags: Any) -> Any:
        values = signature.bind(*positional, **flags).arguments
        given = {name: value for name, value in values.items() if name in kind.takes}
        checked = {n: own[n].checked(v, flag(n)) for n, v in values.items() if n in own}
        return module.run(kind(given, values.get("config"), **checked))

    groups = dict.fromkeys(setting.group for setting in kind.flags())
    panels = {name: cyclopts.Group(name, sort_key=order) for order, name in enumerate(groups)}
    parameters = (_parameter(setting, panels[setting.group]) for setting in kind.flags())
    signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    command.__doc__, vars(command)["__signature__"] = module.__doc__, signature
    command.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return command


def _parameter(setting: Setting, group: cyclopts.Group) -> inspect.Parameter:
    is_list, is_switch, default = setting.wanted.is_list, setting.type is Switch, setting.default
    shown = ("off", "on")[default] if isinstance(default, bool) else default
    has_default = default not in (None, "") and not (is_switch and setting.group == OWN)
    is_positional = setting.group == POSITIONAL
    takes_several = is_list and not (is_positional or setting.wanted.is_repeated)
    about = cyclopts.Parameter(
        help=setting.help + f" (default: {shown})" * has_default,
        group=group,
        metavar=setting.metavar or None,
        negative=spellings(setting)[1:],
        consume_multiple=1 if takes_several else None,
        allow_repeating=True,
        converter=_last_given if takes_several else None,
        # A prompt may begin with a dash.
        allow_leading_hyphen=is_positional or setting.type is Prompt,
        json_list=False,
        show_default=False,
    )
    text: Any = bool if is_switch else list[str] if is_list else str
    kind: Any = Annotated[text if is_positional else text | None, about]
    if is_positional:
        return inspect.Parameter(setting.name, inspect.Parameter.POSITIONAL_ONLY, annotation=kind)
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind
    )


def _last_given(_: object, tokens: Sequence[cyclopts.Token]) -> list[str]:
    """A flag that is repeated replaces its earlier values, where Cyclopts would add to them."""
    start = max(place for place, token in enumerate(tokens) if not token.index)
    return [token.value for token in tokens[start:]]
