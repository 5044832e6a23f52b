"""The model card of a run's result. It names no local file or folder, since cards get published."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from kerasft._internal.files import write_text
from kerasft._internal.version import __version__
from kerasft.formats import publishing
from kerasft.formats.source import ModelSource

_METHODS = {"sft": "supervised fine-tuning", "pretrain": "training on plain text"}
_METHODS |= {"Classification": "training on labels", "BradleyTerry": "reward modelling"}
_LABELS = "The latter needs the `id2label` and `pad_token_id` in `classifier_config.json`. "
_IN_TRANSFORMERS = {"TextClassifier": ("text-classification", "SequenceClassification")}


def write_card(
    folder: Path,
    base: ModelSource | None,
    method: str,
    facts: Mapping[str, Any],
    kind: str,
    sees_pictures: bool = False,
) -> None:
    """`kind` names the task's class."""
    tag, theirs = _IN_TRANSFORMERS.get(kind, ("text-generation", kind))
    # Unified-IO 2, which transformers does not have.
    is_ours_alone = sees_pictures and kind == "Seq2SeqLM"
    if sees_pictures := sees_pictures and kind == "CausalLM":
        tag, theirs = "image-text-to-text", "ImageTextToText"
    is_adapter = (folder / "adapter_config.json").exists()
    library = "kerasft" if is_ours_alone else "peft" if is_adapter else "transformers"
    header = {
        "library_name": library,
        "pipeline_tag": tag,
        "tags": ["kerasft", method.lower()],
    }
    if base:
        public = publishing.public_source(base)
        facts = {"base model": public.name if public else "a local folder", **facts}
        header |= {"base_model": public.name} if public and public.revision else {}
    loader = f"Auto{'Peft' * is_adapter}ModelFor{theirs}"
    loader = "PeftModel" if is_adapter and sees_pictures else loader
    other = "" if is_ours_alone else f" or `{library}.{loader}.from_pretrained`"
    labels = _LABELS * (is_adapter and kind == "TextClassifier")
    # An indented block keeps whatever is in a name as plain text.
    table = textwrap.indent(yaml.safe_dump(dict(facts), sort_keys=False), "    ")
    write_text(
        folder / "README.md",
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n"
        f"# A {'fine-tuned' if base else 'trained'} {'LoRA adapter' if is_adapter else 'model'}\n\n"
        f"Made by {_METHODS.get(method, method)} with kerasft {__version__}. "
        "Load it with "
        f"`kerasft.{kind}.from_preset`{other}. {labels}"
        f"The base model's licence applies.\n\n{table}",
    )
