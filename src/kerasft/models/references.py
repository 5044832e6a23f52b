"""The reference's log-probabilities: the model's own as a run began, found once and kept."""

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from numpy.typing import NDArray

from kerasft.data import cache
from kerasft.data.dataset import Dataset
from kerasft.distribution import hosts
from kerasft.distribution.weights import Values, checksums
from kerasft.errors import InputError, brief
from kerasft.losses.replies import REFERENCES
from kerasft.models import prefixes
from kerasft.models.feed import Feed
from kerasft.models.loop import SavedRun
from kerasft.models.step import Step
from kerasft.notices import count, notify, warn
from kerasft.ops import compiling

FORMAT_VERSION = 1
_SECONDS_BETWEEN_LINES = 15
# `[2, examples]`: each one's first sequence, and its second.
Scores = NDArray[np.float32]


class References:
    """`name` is a digest of the reference model, which a checkpoint keeps."""

    def __init__(self) -> None:
        self.name: str | None = None
        # By that name, and the data's content.
        self._scores: dict[tuple[str, str], Scores] = {}
        # The model at the start: its name, each weight's checksum, and its adapter's values.
        self._own_name = ""
        self._start: dict[str, int] = {}
        self._adapter: dict[str, NDArray[Any]] = {}

    def of(self, data: object) -> Scores | None:
        if self.name and isinstance(data, Dataset):
            return self._scores.get((self.name, data.content))
        return None

    def prepare(self, step: Step, datasets: Sequence[Dataset], run: SavedRun | None = None) -> None:
        """Must come before training, or a checkpoint, changes the model."""
        values = self._starting_values(step)
        # The model that is given to resume a run may already have been trained in it.
        self.name = name = (run and run.reference) or self.name or self._own_name
        folders = [*([run.folder] if run else []), epath.Path(cache.root(), "references")]
        for data in datasets:
            key = hashlib.sha256(f"{name}{data.content}".encode()).hexdigest()[:32]
            paths = [folder / f"{FORMAT_VERSION}-{key}.json" for folder in folders]
            if (scores := self.of(data)) is None:
                scores = _find(step, values if name == self._own_name else None, data, paths)
            self._scores[name, data.content] = scores
            hosts.on_first(functools.partial(_write, paths, scores))

    def _starting_values(self, step: Step) -> Values | None:
        backbone = step.backbone
        now = {key: found.exact for key, found in checksums(backbone.values()).items()}
        changed = {key for key, checksum in self._start.items() if now[key] != checksum}
        if not changed:
            own = backbone.adapter_weights()
            self._start, self._adapter = now, {w.key: hosts.fetch(w.value).copy() for w in own}
            model = backbone.spec, backbone.compute_dtype, backbone.lora, sorted(now.items())
            self.name, self._own_name = None, hashlib.sha256(repr(model).encode()).hexdigest()[:32]
        elif not changed <= self._adapter.keys() or now.keys() != self._start.keys():
            return None
        return backbone.values() | {
            w.key: jax.make_array_from_callback(
                w.shape, w.sharding, self._adapter[w.key].__getitem__
            )
            for w in backbone.weights
            if w.key in changed
        }


def _find(step: Step, values: Values | None, data: Dataset, paths: Sequence[epath.Path]) -> Scores:
    if found := hosts.on_first(lambda: _read(paths, len(data.examples))):
        notify(f"The reference has scored {data.corpus.name} before.")
        return np.array(found, np.float32)
    if values is None:
        raise InputError(
            "The reference is the model as training began, and it never scored "
            f"{data.corpus.name}. Give that data to the first fit as validation_data; or to resume "
            "a run, load the model that it began from."
        )
    return _score(step, values, data)


def _score(step: Step, values: Values, data: Dataset) -> Scores:
    distribution, size = step.backbone.distribution, len(data.examples)
    notify(f"Scoring {count(size, 'example')} with the model as it is now, which is the reference.")
    run = jax.jit(step.scores, static_argnums=2, compiler_options=compiling.options())
    feed = Feed(data, distribution, trees=prefixes.choose(step, data, training=False))
    scores, shown = np.zeros((2, size), np.float32), time.monotonic()

    def placed(x: NDArray[Any]) -> jax.Array:
        layout = distribution.get_data_layout(x.shape).backend_layout
        return jax.make_array_from_process_local_data(layout, x)

    for index in range(len(feed)):
        found = run(values, jax.tree.map(placed, feed[index][0]), size)
        scores += [hosts.fetch(found[name]) for name in REFERENCES]
        if time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            notify(f"Scoring: batch {index + 1:,} of {len(feed):,}.")
    if not np.isfinite(scores).all():
        raise InputError(
            f"The model gives {data.corpus.name} a log-probability that is not finite, so it "
            "cannot be a reference. Check its weights, or use float32."
        )
    return scores


def _read(paths: Sequence[epath.Path], size: int) -> list[list[float]] | None:
    """A copy that is missing or damaged is only made again."""
    for path in paths:
        with contextlib.suppress(OSError, ValueError, TypeError):
            scores = np.array(json.loads(path.read_text()), np.float32)
            if scores.shape == (2, size) and np.isfinite(scores).all():
                return scores.tolist()
    return None


def _write(paths: Sequence[epath.Path], scores: Scores) -> None:
    for path in paths:
        try:
            if _read([path], scores.shape[1]) is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(scores.tolist()))
        except OSError as error:
            warn(f"The reference's scores are not kept in {path.parent}: {brief(error)}.")
