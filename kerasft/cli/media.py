"""The pictures and the sound that `generate` and `chat` send with a prompt, and that they save."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerasft._internal import disk
from kerasft._internal.errors import InputError
from kerasft._internal.files import require_file

_ONLY = "is for Unified-IO 2, and this is a {} model. Drop it."


class Media:
    """Its files are checked before any model is opened."""

    def __init__(self, images: Sequence[str], audio: str | None, output: str | None) -> None:
        self._files = [*(("image", name) for name in images), *[("audio", audio)] * bool(audio)]
        for _, name in self._files:
            require_file(Path(str(name)).expanduser())
        self.output = Path(output).expanduser() if output else None
        if self.output and self.output.suffix.lower() not in (".png", ".wav"):
            raise InputError(
                f"--output must end in .png for a picture, or .wav for sound. Received: {output}."
            )
        if self.output and (self.output.is_dir() or not self.output.parent.is_dir()):
            raise InputError(
                f"--output must be a file in a folder that exists. Received: {output}."
            )

    def require_model(self, model_type: str, sees: bool, hears: bool) -> None:
        kinds = {kind for kind, _ in self._files}
        if "image" in kinds and not sees:
            raise InputError(
                f"--image needs a model that sees pictures, and this {model_type} model takes only "
                "text. Drop it, or choose a vision-language model."
            )
        for flag, is_given in ("--audio", "audio" in kinds), ("--output", self.output):
            if is_given and not hears:
                raise InputError(f"{flag} {_ONLY.format(model_type)}")

    def content(self, text: str) -> Any:
        """That of a user's turn."""
        parts = [{"type": kind, kind: name} for kind, name in self._files]
        return [*parts, {"type": "text", "text": text}] if parts else text

    def prompt(self, text: str) -> Any:
        return [{"role": "user", "content": self.content(text)}] if self._files else text

    def write(self, model: Any, text: str, sampling: Mapping[str, Any]) -> str:
        """Has the model make the output, and gives its path."""
        from kerasft.data.sounds.sound import as_wav
        from kerasft.distribution import hosts

        path, content = self.output, io.BytesIO()
        assert path
        if path.suffix.lower() == ".png":
            model.generate_image(self.prompt(text), **sampling).save(content, "PNG")
        else:
            samples = model.generate_audio(self.prompt(text), **sampling)
            content.write(as_wav(samples / max(abs(samples).max(), 1)))

        def save() -> None:
            with disk.writing(path):
                path.write_bytes(content.getvalue())

        hosts.on_first(save)
        return str(path)
