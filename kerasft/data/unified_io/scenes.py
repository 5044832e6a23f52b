"""A prompt's pictures and sound, which stand before its text as one run of ids.

The last picture is seen in full and the last stretch of sound is heard in full. Those before them
are the model's history, as the frames of a video would be.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.data.pictures import views
from kerasft.data.pictures.picture import Picture
from kerasft.data.sounds.sound import Sound
from kerasft.data.sources.base import BadRowError
from kerasft.data.unified_io import patches, senses
from kerasft.data.unified_io.senses import Kind

# With the four of each that the model was trained to have as history.
MOST_FRAMES = 5
# An input's 24 patches span the 32 codes of a picture that is drawn. Sound has the same steps.
_STEP = 32 / 24


class Frame(NamedTuple):
    kind: Kind
    # Among the scene's pictures, or its stretches.
    number: int
    # Those of its tokens that the encoder is given.
    tokens: NDArray[np.int64]

    @classmethod
    def of(cls, kind: Kind, number: int, mask: NDArray[np.bool]) -> "Frame":
        tokens = np.arange(kind.latents * mask.any()) if kind.latents else np.flatnonzero(mask)
        return cls(kind, number, tokens)

    def coordinates(self) -> NDArray[np.float64]:
        """`[2, tokens]`."""
        if self.kind.latents:
            return np.array(np.broadcast_arrays(self.number, self.tokens), float)
        return np.array(np.divmod(self.tokens, self.kind.grid[1])) * _STEP


class Scene(views.View):
    """It is found by its ids as a picture's view is, but has no one picture and no processor."""

    def __init__(self, media: Sequence[Picture | Sound], key: bytes, token_id: int) -> None:
        self._take(media)
        self._check()
        masks = [
            (kind, number, patches.picture_mask(picture.height, picture.width, _size(kind)))
            for number, (kind, picture) in enumerate(self._seen())
        ]
        for (_, _, mask), picture in zip(masks, self._pictures, strict=True):
            if not mask.any():
                raise BadRowError(
                    f"{picture.name} is {picture.width:,} by {picture.height:,} pixels, so thin "
                    "that it fills no patch.\nExpected one that is nearer to a square."
                )
        masks += [(kind, number, own.mask) for number, (kind, own) in enumerate(self._heard())]
        self.frames = [Frame.of(*each) for each in masks]
        self.grid = 1, sum(len(frame.tokens) for frame in self.frames)
        self.number, self.token_id, self.ids = 1, token_id, views.ids_for(key, self.grid[1])

    def __repr__(self) -> str:
        return f"Scene({', '.join(each.name for each in self.pictures)})"

    @classmethod
    def of(cls, media: Sequence[Picture | Sound], token_id: int) -> "Scene":
        """It lasts for as long as the first of them does."""
        key = b"scene" + b"".join(each.digest for each in media)
        scene = media[0].views[key] = views.kept(cls(media, key, token_id))
        scene._take(media)  # An equal one's files may be gone.
        return scene

    def _take(self, media: Sequence[Picture | Sound]) -> None:
        self._pictures = [each for each in media if isinstance(each, Picture)]
        self._sounds = [each for each in media if isinstance(each, Sound)]

    @property
    def pictures(self) -> list[Any]:
        return [*self._pictures, *self._sounds]

    def read(self) -> list[patches.Patches]:
        """For each of its frames."""
        seen = [patches.of_picture(each.pixels(), _size(kind)) for kind, each in self._seen()]
        return seen + [own for _, own in self._heard()]

    def _seen(self) -> list[tuple[Kind, Picture]]:
        earlier = [(senses.EARLIER_PICTURE, each) for each in self._pictures[:-1]]
        return earlier + [(senses.PICTURE, each) for each in self._pictures[-1:]]

    def _heard(self) -> list[tuple[Kind, patches.Patches]]:
        if not self._sounds:
            return []
        sound = self._sounds[0]
        *earlier, last = patches.of_sound(sound.samples(), patches.stretches(sound.seconds))
        return [*((senses.EARLIER_SOUND, each) for each in earlier), (senses.SOUND, last)]

    def _check(self) -> None:
        if len(self._pictures) > MOST_FRAMES or len(self._sounds) > 1:
            raise BadRowError(
                f"this prompt has {len(self._pictures)} pictures and {len(self._sounds)} sounds.\n"
                f"Expected up to {MOST_FRAMES} pictures and one sound, as Unified-IO 2 was trained."
            )
        for sound in self._sounds:
            if patches.stretches(sound.seconds) > MOST_FRAMES:
                raise BadRowError(
                    f"{sound.name} lasts {sound.seconds:,.1f} seconds.\nExpected up to "
                    f"{MOST_FRAMES * patches.STRETCH:.1f}, which is all that Unified-IO 2 hears: "
                    "cut it."
                )


def _size(kind: Kind) -> int:
    return kind.grid[0] * patches.SIDE
