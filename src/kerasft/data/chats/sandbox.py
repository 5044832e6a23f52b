"""Runs a chat template in Jinja's sandbox, with the helpers that transformers gives it."""

import functools
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox

from kerasft.data.fields import as_json
from kerasft.errors import InputError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # The general checks on `message.role` and `loop.first` would be a third of the time.
        if type(obj) is jinja2.runtime.LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTag(jinja2.ext.Extension):
    """Lets a template keep transformers' `{% generation %}` tags, which are not needed here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def compiled(source: str, name: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = as_json
    environment.globals["raise_exception"] = _raise_exception
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(
            f"{name} is not valid Jinja at line {error.lineno}: {error.message} "
            "Mend it, or give another with --chat-template."
        ) from None
    # Each rendering copies the globals, which is slow from the chain of maps that they come as.
    template.globals = dict(template.globals)
    return template
