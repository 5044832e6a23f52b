"""The types of settings. pydantic checks a flag's text and a YAML value alike against them."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from kerasft._internal import durations
from kerasft._internal.errors import InputError


@dataclass(frozen=True)
class Wanted:
    """What an error says that a value must be."""

    words: str
    # Whether its flag takes several values.
    is_list: bool = False
    # Whether it takes them one at a time, by being given again.
    is_repeated: bool = False


class Setting(NamedTuple):
    name: str
    type: Any
    default: Any
    help: str
    group: str
    metavar: str

    @property
    def wanted(self) -> Wanted:
        found = [each for each in get_args(self.type) if isinstance(each, Wanted)]
        return found[-1] if found else Wanted(" or ".join(get_args(self.type)))

    def checked(self, value: Any, shown: str) -> Any:
        """`shown` is its name as the user wrote it."""
        try:
            return _adapter(self.type).validate_python(value)
        except pydantic.ValidationError:
            raise InputError(f"{shown} must be {self.wanted.words}. Received: {value!r}.") from None


_adapter = functools.cache(pydantic.TypeAdapter)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _words(value: Any) -> list[str]:
    return [word for item in _listed(value) for word in str(item).replace(",", " ").split()]


def _pairs(value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        return {str(key): str(item) for key, item in value.items()}
    parts = [part.partition("=") for part in str(value).split(",")]
    found = {key.strip(): item.strip() for key, _, item in parts}
    if len(found) < len(parts):
        raise ValueError("A name is repeated.")
    return found


def _amount(value: Any) -> Any:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)([KMBT]?)", str(value), re.IGNORECASE)
    return match and round(float(match[1]) * 1000 ** " KMBT".index(match[2].upper() or " "))


def _duration(text: str) -> str:
    durations.seconds(text)
    return text


def _address(text: str) -> str:
    match = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError("It has no port.")
    return text


# By way of its text, so that YAML's `true` is no number.
_Whole = Annotated[int, BeforeValidator(str)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(str)]
_Some = Field(min_length=1)

Switch = Annotated[bool, Field(strict=True), Wanted("true or false")]
Text = Annotated[str, _Some, Wanted("text")]
Whole = Annotated[_Whole, Field(ge=0), Wanted("a whole number from 0")]
Count = Annotated[_Whole, Field(ge=1), Wanted("a whole number from 1")]
Length = Annotated[_Whole, Field(ge=2), Wanted("a whole number from 2")]
Amount = Annotated[
    pydantic.PositiveInt,
    BeforeValidator(_amount),
    Wanted("a whole number from 1, as in 20000, 500M or 2B"),
]
Positive = Annotated[_Number, Field(gt=0), Wanted("a number above 0")]
NonNegative = Annotated[_Number, Field(ge=0), Wanted("a number from 0")]
Fraction = Annotated[_Number, Field(gt=0, lt=1), Wanted("a number above 0 and below 1")]
Rate = Annotated[_Number, Field(ge=0, lt=1), Wanted("a number from 0 and below 1")]
Share = Annotated[_Number, Field(ge=0, le=1), Wanted("a number from 0 to 1")]
Smoothing = Annotated[_Number, Field(ge=0, lt=0.5), Wanted("a number from 0 and below 0.5")]
Texts = Annotated[
    list[Text], _Some, BeforeValidator(_listed), Wanted("text, or a list of texts", is_list=True)
]
Files = Annotated[list[Text], Wanted("a file's path", is_list=True, is_repeated=True)]
Prompt = Annotated[str, Wanted("text")]
Prompts = Annotated[list[str], Wanted("text", is_list=True)]
Sources = Annotated[Texts, AfterValidator(lambda found: found[0] if len(found) == 1 else found)]
Names = Annotated[
    list[str],
    _Some,
    BeforeValidator(_words),
    Wanted("names with commas between them", is_list=True),
]
Weights = Annotated[
    list[Positive],
    _Some,
    BeforeValidator(_words),
    Wanted("numbers above 0, one for each source", is_list=True),
]
Numbers = Annotated[list[_Number], _Some, BeforeValidator(_words), Wanted("numbers", is_list=True)]
TokenIds = Annotated[
    list[Whole],
    _Some,
    BeforeValidator(_words),
    Wanted("token ids with commas between them", is_list=True),
]
Loggers = Annotated[
    list[Literal["tensorboard", "wandb"]],
    BeforeValidator(
        lambda value: [name for name in dict.fromkeys(_words(value)) if name != "none"]
    ),
    Wanted("tensorboard, wandb, both, or none", is_list=True),
]
Columns = Annotated[
    dict[str, Text], BeforeValidator(_pairs), Wanted("name=value pairs with commas between them")
]
Mesh = Annotated[
    dict[Literal["data", "fsdp", "tensor", "sequence"], Annotated[int, Field(ge=-1)]],
    _Some,
    BeforeValidator(_pairs),
    Wanted("sizes for data, fsdp, tensor or sequence, as in fsdp=-1,tensor=2"),
]
Duration = Annotated[str, AfterValidator(_duration), Wanted(durations.WANTED)]
Address = Annotated[str, AfterValidator(_address), Wanted("a host and a port, as in host0:8476")]
# A bare number of bytes is more likely to be meant as gigabytes.
Size = Annotated[
    pydantic.ByteSize,
    Field(ge=10**6),
    AfterValidator(int),
    Wanted("a size with its unit, as in 16GiB or 80GB"),
]
JsonObject = Annotated[pydantic.Json[dict[str, Any]] | dict[str, Any], Wanted("a JSON object")]


def setting(group: str, kind: Any, metavar: str, about: str, default: Any = None) -> Any:
    """A dataclass's field, which is a flag and a config's key too."""
    found = Setting("", kind, default, about, group, metavar)
    return dataclasses.field(default=default, metadata={"setting": found})


def settings_of(kind: Any) -> dict[str, Setting]:
    fields = (field for field in dataclasses.fields(kind) if field.metadata)
    return {f.name: f.metadata["setting"]._replace(name=f.name) for f in fields}
