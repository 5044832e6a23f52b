"""What a task with a language model's head adds: generation and export."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from kerasft._internal import defaults
from kerasft._internal.errors import InputError, require_at_least
from kerasft.distribution import hosts
from kerasft.generation.generator import Generator, Memory
from kerasft.generation.prompts import Prompt, read_prompts, read_stop_ids
from kerasft.generation.sampling import Sampling, Stops
from kerasft.generation.streaming import Stream
from kerasft.planning import budget
from kerasft.saving import gguf_files, towers
from kerasft.tasks.exportable import Exportable


class LanguageModel(Exportable):
    def __init__(self, *args: Any, head: object = None, **kwargs: Any) -> None:
        if head:
            raise InputError(
                f"{type(self).__name__} has its own head. Use kerasft.Task.from_preset."
            )
        super().__init__(*args, **kwargs)
        self.generator = Generator(self.backbone, self.head)

    def generate(
        self,
        prompts: Any,
        max_length: int | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop_token_ids: Sequence[int] | Literal["auto"] | None = "auto",
        stop_strings: Sequence[str] | str = (),
        batch_size: int = 16,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Gives the reply to a prompt, without the prompt; for a list of prompts, a list.

        Args:
            prompts: A list of messages, which may have pictures; a string, which is a user's turn
                if the model has a chat template; or token ids, for which the reply is ids too,
                with its stop token.
            max_length: The most tokens in prompt and reply together; with an encoder, in the reply.
            max_new_tokens: The most tokens in a reply; 256 if neither limit is given.
            temperature: Greedy at 0. Above it, tokens are drawn within `top_k`, `top_p` and
                `min_p`: afresh on each call, or alike for one `seed`.
            repetition_penalty: Above 1, the tokens of the prompt and of the reply so far are less
                likely, as in transformers.
            stop_token_ids: By default the model's end tokens. `None` never stops early.
            stop_strings: A reply also ends where it has one of these, which its text leaves out.
            batch_size: The most replies decoded at once. One that ends makes way for the next, and
                a prompt that is repeated is read once.
            tools: Their JSON schemas, for the chat template, as in the data.
            chat_template_kwargs: More values for the template, such as `enable_thinking`.

        Example:
            model.generate([{"role": "user", "content": "Hello"}], max_new_tokens=64)
        """
        require_at_least("batch_size", batch_size, 1)
        sampling = Sampling(temperature, top_k, top_p, seed, min_p, repetition_penalty)
        spec, stops = self.backbone.spec, self._stops(stop_strings, stop_token_ids)
        read, is_batch = read_prompts(prompts, self.tokenizer, spec, tools, chat_template_kwargs)
        limits = [prompt.limit(spec, max_new_tokens, max_length) for prompt in read]
        if any(prompt.pictures for prompt in read):
            towers.load(self.backbone, self.origin)
        with budget.explaining(lambda: None, "Lower batch_size or max_new_tokens."):
            new = self.generator([p.ids for p in read], limits, stops, sampling, batch_size)
        replies = [prompt.reply(reply.ids, stops) for prompt, reply in zip(read, new, strict=True)]
        return replies if is_batch else replies[0]

    def _stops(self, strings: Sequence[str] | str, token_ids: Any = "auto") -> Stops:
        ids = read_stop_ids(token_ids, lambda: self.origin.stop_ids(self.tokenizer))
        if strings and not self.tokenizer:
            raise InputError("This model has no tokenizer.json, so give stop_token_ids alone.")
        return Stops(ids, strings or (), self.tokenizer.decode if self.tokenizer else str)

    def _stream(
        self, prompt: Prompt, limit: int, sampling: Sampling, strings: Sequence[str], memory: Memory
    ) -> Stream:
        """The reply that `generate` gives to one prompt of text, as it is decoded."""
        stops = self._stops(strings)
        if prompt.pictures:
            towers.load(self.backbone, self.origin)
        tokens = self.generator.stream(prompt.ids, limit, stops, sampling, memory)
        return Stream(prompt, tokens, stops)

    def export_to_gguf(
        self, path: str | os.PathLike[str], quantization: str = defaults.GGUF_QUANTIZATIONS[0]
    ) -> None:
        """Writes a new file for llama.cpp, with any adapter merged, and a Modelfile for Ollama.

        It needs the `gguf` extra. What llama.cpp would run wrongly is refused.

        Args:
            quantization: `f16`, `bf16`, `q8_0` or `q4_0`.

        Example:
            model.export_to_gguf("tuned.gguf", quantization="q8_0")
        """
        file = Path(path).expanduser()
        gguf_files.write(file, self.backbone, self.origin, self.tokenizer, quantization)

    def save_to_preset(self, path: str | os.PathLike[str]) -> None:
        """Writes a KerasNLP preset, with any adapter merged. The folder must be new or empty.

        `keras_nlp.models.CausalLM.from_preset` loads it. What a preset cannot express is refused.

        Example:
            model.save_to_preset("tuned")
        """
        with hosts.new_folder(Path(path).expanduser()) as draft:
            self.exporter().keras_nlp(draft)
