"""Reads the scenes of some rows, and lays their patches out for the towers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from kerasft._internal.errors import InputError
from kerasft.data.pictures import views
from kerasft.data.unified_io.scenes import Scene
from kerasft.data.unified_io.senses import KINDS, PICTURE, Frames, Senses

# For each row, its scenes with their first places.
_Placed = Sequence[Sequence[tuple[int, Scene]]]


def read(ids: NDArray[np.int32]) -> tuple[NDArray[np.int32], Senses | None]:
    """An encoder's rows with zeros for their scenes, and what takes the place of those."""
    if not (ids < 0).any():
        return ids, None
    rows = [[(start, _known(view)) for start, _, view in views.runs(row)] for row in ids]
    kinds = [[frame.kind for _, scene in row for frame in scene.frames] for row in rows]
    counts = (max(own.count(kind) for own in kinds) for kind in KINDS)
    # Any other room is another program, so each is rounded up to a power of two.
    room = [count and 1 << (count - 1).bit_length() for count in counts]
    return ids.clip(min=0), _laid_out(rows, ids.shape[1], room)


def empty(rows: int, length: int) -> Senses:
    """For a plan: with room for the square pictures that fill a row, and one of each other kind."""
    room = [-(-length // kind.tokens) if kind is PICTURE else 1 for kind in KINDS]
    return _laid_out([[]] * rows, length, room)


def _known(view: views.View | None) -> Scene:
    if not isinstance(view, Scene):
        raise InputError(
            "These token ids stand for a picture or a sound that is no longer loaded. Keep the "
            "dataset that they came from."
        )
    return view


def _laid_out(rows: _Placed, length: int, room: Sequence[int]) -> Senses:
    sizes = dict(zip(KINDS, room, strict=True))
    masks = {kind: np.zeros((len(rows), n, kind.patches), bool) for kind, n in sizes.items()}
    values = {kind: np.zeros((*masks[kind].shape, kind.values), np.float32) for kind in KINDS}
    starts = np.cumsum([1, *(kind.tokens * n for kind, n in sizes.items())])
    sources, places = np.zeros((len(rows), length), np.int32), np.zeros((2, len(rows), length))
    with ThreadPoolExecutor() as pool:
        scenes = list(dict.fromkeys(scene for row in rows for _, scene in row))
        patches = dict(zip(scenes, pool.map(Scene.read, scenes), strict=True))
    for row, placed in enumerate(rows):
        used = dict.fromkeys(KINDS, 0)
        for start, scene in placed:
            for frame, own in zip(scene.frames, patches[scene], strict=True):
                kind, tokens = frame.kind, start + np.arange(len(frame.tokens))
                values[kind][row, used[kind]], masks[kind][row, used[kind]] = own
                first = starts[KINDS.index(kind)] + used[kind] * kind.tokens
                sources[row, tokens], places[:, row, tokens] = (
                    first + frame.tokens,
                    frame.coordinates(),
                )
                start, used[kind] = start + len(tokens), used[kind] + 1
    frames = (
        Frames(*(x[kind].reshape(len(rows), -1) for x in (values, masks))) if n else None
        for kind, n in sizes.items()
    )
    return Senses(tuple(frames), sources, *places.astype(np.float32))
