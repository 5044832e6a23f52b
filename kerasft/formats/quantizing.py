"""Settles which quantization is meant by its several spellings, and by what a run had."""

from typing import Literal

from kerasft._internal.defaults import INT8, TRAINABLE_INT8
from kerasft._internal.errors import InputError


def of_switches(trained: str | None) -> tuple[str, str]:
    """What 8 and 4 bits mean. A release's own codes are not rounded again into as many bits."""
    kind = "" if trained == TRAINABLE_INT8 else (trained or "").partition("-")[0]
    return (
        trained if trained and kind.endswith("8") else INT8,
        trained if trained and kind.endswith("4") else "nf4",
    )


def shown(name: str) -> str:
    """As a user asks for it. `int8` is one word, however many inputs share a scale."""
    return "int8" if name.startswith("int8") else name


def chosen(
    trained: str | None,
    quantize: str | Literal[False] | None,
    load_in_8bit: bool | None = None,
    load_in_4bit: bool | None = None,
    train_in_8bit: bool | None = None,
) -> str | None:
    """The stored name. Where nothing is asked for or turned off, it is as it was `trained`."""
    if quantize == "int8":
        quantize = "int8" if trained == "int8" else INT8
    switches = dict(zip(of_switches(trained), (load_in_8bit, load_in_4bit), strict=True))
    asked = [name for name, on in switches.items() if on and name != quantize]
    if len(asked) + (quantize is not None) + bool(train_in_8bit) > 1:
        raise InputError("Give only one of load_in_8bit, load_in_4bit, train_in_8bit and quantize.")
    if train_in_8bit:
        return TRAINABLE_INT8
    if quantize is not None:
        return None if quantize is False else quantize
    is_off = (switches | {TRAINABLE_INT8: train_in_8bit}).get(trained or "") is False
    return asked[0] if asked else None if is_off else trained
