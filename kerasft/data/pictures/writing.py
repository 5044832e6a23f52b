"""Puts a chat's pictures into its text, and then into its token ids."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerasft.data.pictures.picture import Picture
from kerasft.data.pictures.processor import Processor
from kerasft.data.pictures.views import views_of
from kerasft.data.sources.base import BadRowError


class Shown(NamedTuple):
    """A chat's pictures, in order. A text may be only the start of that chat."""

    pictures: Sequence[Picture]
    processor: Processor
    token_id: int

    def require_all(self, text: str, template: str) -> None:
        if (found := text.count(self.processor.placeholder)) != len(self.pictures):
            raise BadRowError(
                f"{template} writes {self.processor.placeholder} {found} times, for a chat with "
                f"{len(self.pictures)} of them.\nExpected pictures only in the user's turns, and "
                "that token in no reply."
            )

    def expanded(self, text: str, places: Sequence[int] = ()) -> tuple[str, list[int]]:
        """With each picture's own text for its placeholder, and where those `places` then are."""
        pieces, moved = text.split(placeholder := self.processor.placeholder), np.array(places, int)
        found = re.finditer(re.escape(placeholder), text)
        for number, (match, picture) in enumerate(zip(found, self.pictures, strict=False)):
            own = self.processor.layout(picture.height, picture.width).text
            pieces[number] += own
            moved += np.greater(places, match.start()) * (len(own) - len(placeholder))
        return "".join(pieces), moved.tolist()

    def spliced(self, ids: Any, *beside: NDArray[Any]) -> list[NDArray[Any]]:
        """The ids with each view's run for its one token, and any arrays that go with them."""
        views = [v for each in self.pictures for v in views_of(each, self.processor, self.token_id)]
        ids = np.asarray(ids, np.int32)
        places, repeats = np.flatnonzero(ids == self.token_id)[: len(views)], np.ones(len(ids), int)
        repeats[places] = [len(view.ids) for view in views[: len(places)]]
        longer = [np.repeat(each, repeats) for each in (ids, *beside)]
        for stop, view in zip(repeats.cumsum()[places], views, strict=False):
            longer[0][stop - len(view.ids) : stop] = view.ids
        return longer
