"""The public classifier, which is also the reward model."""

import functools
import os
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError, as_whole
from kerasft.backbones import inputs
from kerasft.backbones.backbone import Backbone
from kerasft.data import annotated, labelled
from kerasft.data.chats.messages import Chat, parse_messages
from kerasft.data.class_labels import Classes
from kerasft.data.completions import Pair
from kerasft.data.encoding import encode_text
from kerasft.data.store import Tokens
from kerasft.data.tokenizer import Tokenizer
from kerasft.formats.preset import Preset
from kerasft.modeling.classifier import ClassifierHead
from kerasft.objectives.classification import Classification
from kerasft.saving import loading
from kerasft.saving.origin import Origin
from kerasft.tasks.exportable import Exportable
from kerasft.training.classifying import Classifier


@keras.saving.register_keras_serializable(package="kerasft")
class TextClassifier(Exportable):
    """A decoder that gives a text one label, several, or a number. Make one with `from_preset`.

    With one output and `kerasft.losses.BradleyTerry`, it is a reward model.

    Attributes:
        class_names: One for each output.

    Example:
        model = kerasft.TextClassifier.from_preset(source, class_names=["billing", "bug"])
        model.fit(kerasft.load_labelled("tickets.csv", model.tokenizer))
        model.predict(["I was charged twice"])
    """

    task, default_name = "TextClassifier", "text_classifier"

    def __init__(
        self,
        backbone: Backbone,
        origin: Origin | None = None,
        tokenizer: Tokenizer | None = None,
        name: str | None = None,
        head: object = None,
    ) -> None:
        if head or origin is None:
            raise InputError(
                "Make a model with TextClassifier.from_preset(source, class_names=...)."
            )
        classes, padding_id = Classes.of_config(origin.config), origin.config.get("pad_token_id")
        own = functools.partial(ClassifierHead, outputs=len(classes.names), padding_id=padding_id)
        super().__init__(backbone, origin, tokenizer, name, own)
        self.classes, self._make_head = classes, None
        self.classify = Classifier(backbone, self.head)

    @classmethod
    def from_preset(
        cls,
        source: str | os.PathLike[str] | keras.Model | Preset,
        *,
        class_names: Sequence[str] | None = None,
        num_classes: int | None = None,
        problem_type: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Loads a classifier, or a language model with a new head that starts at zero.

        It also takes the arguments of `CausalLM.from_preset`.

        Args:
            class_names, num_classes: For a new head. A classifier that is loaded has its own.
            problem_type: As in transformers. The default is `single_label_classification`, and for
                one output `regression`. `multi_label_classification` gives any of the classes.

        Example:
            model = kerasft.TextClassifier.from_preset("runs/tickets")
        """
        base = kwargs.pop("base_model", None)
        preset = source if isinstance(source, Preset) else Preset(source, base)
        if (tokenizer := kwargs.pop("tokenizer", None)) is not None:
            preset.take_tokenizer(tokenizer)
        if isinstance(class_names, str) or num_classes not in (
            None,
            len(class_names or ()) or num_classes,
        ):
            raise InputError(
                "class_names must be a list, with a name for each of num_classes if that is given. "
                f"Received: {class_names!r} and {num_classes}."
            )
        count = None if num_classes is None else as_whole("num_classes", num_classes, 1)
        preset.classify(count if class_names is None else [*class_names], problem_type)
        model = super().from_preset(preset, **kwargs)
        if kwargs.get("load_weights", True):
            loading.load_scores(preset, model.head.score.kernel)
        return model

    @property
    def class_names(self) -> list[str]:
        return list(self.classes.names)

    def default_loss(self) -> Classification:
        return Classification(self.classes.problem_type, len(self.classes.names))

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> keras.callbacks.History:
        """`x` is from `load_labelled`, or is texts with labels `y`. It needs no `compile`.

        Example:
            model.fit(["I was charged twice", "It crashes"], ["billing", "bug"], epochs=3)
        """
        if not self.compiled:
            self.compile()
        if isinstance(held_out := kwargs.get("validation_data"), tuple) and len(held_out) == 2:
            kwargs["validation_data"] = self._with_labels(*held_out, None)[0]
        return super().fit(*self._with_labels(x, y, batch_size), *args, **kwargs)

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Takes what `fit` takes. Means are over the examples.

        Example:
            model.evaluate(held_out, return_dict=True)["accuracy"]
        """
        return super().evaluate(*self._with_labels(x, y, batch_size), *args, **kwargs)

    def _with_labels(self, x: Any, y: Any, batch_size: int | None) -> tuple[Any, Any, int | None]:
        if y is None or not inputs.holds_text(x):
            return x, y, batch_size
        texts, labels = (each.tolist() if hasattr(each, "tolist") else each for each in (x, y))
        if len(texts) != len(labels):
            raise InputError(
                f"There are {len(texts):,} texts and {len(labels):,} labels. Pair them."
            )
        rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
        return labelled.load_labelled(rows, self.tokenizer, batch_size=batch_size), None, None

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """The logits `[texts, outputs]` of strings or of chats, which are packed; or of token ids.

        Example:
            name = model.class_names[model.predict(["I was charged twice"]).argmax()]
        """
        if inputs.holds_text(x) and not isinstance(x, dict):
            given = x.tolist() if hasattr(x, "tolist") else x
            is_one = isinstance(given, str) or isinstance(given[0], dict)
            return self._of_texts([_text(each) for each in ([given] if is_one else given)])
        if getattr(getattr(x, "corpus", None), "kind", None) == "classes":
            return self.classify(list(x.unmixed))
        return super().predict(x, *args, **kwargs)

    def require_one_output(self) -> None:
        if len(self.classes.names) != 1:
            raise InputError(
                f"A reward model has one output, and this one gives {self.classes.describe()}. "
                "Call its predict in a reward function of your own."
            )

    def score_replies(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        """This model as a reward function. It reads a prompt's text, without any pictures."""
        pairs = zip(prompts, completions, strict=True)
        texts = [Pair(p, c) if isinstance(p, str) else _without_pictures(p + c) for p, c in pairs]
        return list(self._of_texts(texts)[:, 0].tolist())

    def _of_texts(self, texts: Sequence[str | Chat | Pair]) -> NDArray[np.float32]:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer.json, so it takes only token ids.")
        examples = list[Tokens]()
        for number, text in enumerate(texts):
            if not (ids := encode_text(self.tokenizer, text)):
                raise InputError(f"Text {number} is empty. Give it at least one token.")
            examples.append(annotated.ending_in_a_target(ids))
        return self.classify(examples)


def _without_pictures(messages: Any) -> Chat:
    turns = parse_messages(messages, "messages")
    return Chat(tuple(turn._replace(content="".join(turn.texts), pictures=()) for turn in turns))


def _text(given: Any) -> str | Chat:
    return given if isinstance(given, str) else Chat(parse_messages(given, "messages"))
