"""What is public. Run it to write surface.txt and the API reference again.

Usage, from the repository's root: python -m tests.surface.listing
"""

import inspect
import re
import textwrap
from pathlib import Path

import kerasft
from kerasft import layers
from kerasft.backbones.backbone import Backbone
from kerasft.cli import COMMANDS
from kerasft.cli.parsing import POSITIONAL, spellings
from kerasft.data.dataset import Dataset
from kerasft.data.tokenizer import Tokenizer
from kerasft.recipes.values import Switch
from tests import snippets

SURFACE, REFERENCE = Path(__file__).with_name("surface.txt"), snippets.ROOT / "docs" / "api.md"
_MODEL = (
    "from_preset enable_lora add_tokens quantize quantization compile plan fit evaluate generate"
)
# Beside those that come from Keras, and the attributes that a docstring names.
_MEMBERS = {
    "kerasft.CausalLM": f"{_MODEL} export_to_transformers export_to_peft save_to_preset",
    "kerasft.TextClassifier": "from_preset fit evaluate predict",
    "kerasft.losses.PairLoss": "per_pair reward",
    "kerasft.losses.TokenLoss": "per_token",
    "kerasft.losses.Objective": "sums frozen_models",
    "kerasft.BatchSource": "batch batch_of",
    "kerasft.layers.Mixer": "forward new_weight init_cache cost",
    "kerasft.layers.Head": "forward",
    "kerasft.layers.Scope": "read",
    "kerasft.layers.Cache": "read write",
    "kerasft.layers.Logits": "cross_entropy token_losses map",
    "Dataset": "split summary",
    "Tokenizer": "encode decode",
}
# Users are given these, and do not make them.
_GIVEN = {"Dataset": Dataset, "Tokenizer": Tokenizer, "Backbone": Backbone}
_NOT_CALLED = (*_GIVEN.values(), kerasft.CausalLM, kerasft.Task, kerasft.Batch, Exception)
_NOT_CALLED += (kerasft.TextClassifier,)
_NOT_CALLED += (layers.Cache, layers.Context, layers.Cost, layers.Logits, layers.Scope)
_PREFACE = """# API

<!-- Written from the docstrings by `python -m tests.surface.listing`. -->

These are the public names. A model also has what any `keras.Model` has, and `.tokenizer`,
`.backbone`, `.head` and `.cursor.step`. `help()` on a name adds an example.
"""


def _public(module):
    for name in module.__all__:
        if inspect.ismodule(found := getattr(module, name)):
            yield from _public(found)
        else:
            yield f"{module.__name__}.{name}", found


def everything():
    """The top level first, and each class before its members."""
    named = [*_public(kerasft), *_GIVEN.items()]
    for name, found in sorted(named, key=lambda each: each[0].count(".") > 1):
        yield name, found
        for member in _MEMBERS.get(name, "").split():
            yield f"{name}.{member}", getattr(found, member)


def signature(name, found):
    if not callable(found) or (inspect.isclass(found) and issubclass(found, _NOT_CALLED)):
        return name
    parameters = inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters
    bare = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature([] if found.__init__ is object.__init__ else bare)}"


def attributes(found):
    section = re.search(r"^Attributes:\n((?: .*\n?)+)", inspect.cleandoc(found.__doc__), re.M)
    return re.findall(r"^    (\w+):", section[1], re.M) if section else []


def flags():
    for name, command in COMMANDS.items():
        for each in command.Arguments.flags():
            words = each.metavar if each.group == POSITIONAL else " ".join(spellings(each))
            value = "" if each.type is Switch or each.group == POSITIONAL else " VALUE"
            yield name, f"{words}{value}{'...' * each.wanted.is_list}"


def surface():
    lines, commands = [], {}
    for name, found in everything():
        lines += [signature(name, found), *(f"{name}.{each}" for each in attributes(found))]
    for name, words in flags():
        commands.setdefault(words, []).append(name)
    return [*lines, *(f"{words}: {' '.join(names)}" for words, names in sorted(commands.items()))]


def _markdown(docstring):
    for block in inspect.cleandoc(docstring).split("\n\nExample:")[0].split("\n\n"):
        title, _, rest = block.partition("\n")
        if title in ("Args:", "Attributes:"):
            dot = "." * (title == "Attributes:")
            items = re.sub(r"^([\w, ]+):", rf"- `{dot}\1`:", textwrap.dedent(rest), flags=re.M)
            yield items.replace("\n    ", "\n  ")
        else:
            yield block


def reference():
    blocks = [_PREFACE.rstrip()]
    for name, found in everything():
        owner, _, member = name.rpartition(".")
        blocks.append(f"### {member}" if owner in _MEMBERS else f"## {name}")
        if (called := signature(name, found)) != name:
            lines = textwrap.fill(called, 100, subsequent_indent="    ", break_on_hyphens=False)
            blocks.append(f"```text\n{lines}\n```")
        blocks += _markdown(found.__doc__)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    SURFACE.write_text("\n".join(surface()) + "\n")
    REFERENCE.write_text(reference())
