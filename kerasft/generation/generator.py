"""From the token ids of prompts to those of replies: many at once, or one as it comes."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kerasft.backbones.backbone import Backbone
from kerasft.data.rows import in_common
from kerasft.distribution import hosts
from kerasft.generation.block_by_block import BlockByBlock
from kerasft.generation.decoding import Decoder, Draw
from kerasft.generation.pool import Job, Pool, Sizes, draw_of
from kerasft.generation.sampling import Sampling, Stops
from kerasft.generation.scheduling import Reply, Scheduler
from kerasft.modeling.heads import LanguageModelHead

# The tokens that are added to a kept cache at a time, if its mixers can take several.
_TOKENS_ADDED = 32
# If they cannot, a whole prompt is read about this many times as fast as single tokens are.
_READING_SPEED = 8


@dataclass
class Memory:
    """A chat's cache, between its turns. The weights must not change while it is kept."""

    pool: Pool | None = None
    # What the cache holds, and the padding before that.
    ids: list[int] = field(default_factory=list)
    padding: int = 0


class Generator:
    def __init__(self, backbone: Backbone, head: LanguageModelHead) -> None:
        self._backbone = backbone
        self._scanned, self._by_block = Decoder(backbone, head), BlockByBlock(backbone, head)

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        limits: Sequence[int],
        stops: Stops,
        sampling: Sampling,
        batch_size: int,
    ) -> list[Reply]:
        hosts.require_same({"the prompts' checksum": hash(tuple(map(tuple, prompts)))})
        seed, replies = seed_of(sampling), [Reply() for _ in prompts]
        for part in 0, 1:
            jobs = [
                self._job([*prompts[number], *reply.ids], limits[number] - len(reply.ids), number)
                for number, reply in enumerate(replies)
                if len(reply.ids) < limits[number] and not reply.has_ended
            ]
            if not jobs:
                break
            draw = self._draw(sampling, stops, seed + part)
            found = Scheduler(self._decoder, self._sizes, jobs, draw, batch_size).run(stops)
            for number, new in found.items():
                old = replies[number]
                replies[number] = Reply(
                    old.ids + new.ids, old.entropies + new.entropies, new.has_ended
                )
        return replies

    def stream(
        self,
        prompt: Sequence[int],
        limit: int,
        stops: Stops,
        sampling: Sampling,
        memory: Memory | None = None,
    ) -> Iterator[int]:
        """The tokens that a call gives for this prompt alone, each as soon as it is chosen."""
        seed, memory, reply = seed_of(sampling), memory or Memory(), list[int]()
        for part in 0, 1:
            job = self._job([*prompt, *reply], limit - len(reply), 0)
            pool = self._recall(memory, job, self._draw(sampling, stops, seed + part))
            for _ in range(job.limit):
                memory.ids.append(int(pool.rows.tokens[0]))
                reply += pool.advance(1)[0].tokens
                yield reply[-1]
                if stops.end(reply) or len(reply) == limit:
                    return

    def _recall(self, memory: Memory, job: Job, draw: Draw) -> Pool:
        """A pool whose one row is ready for the job, with as little read again as can be."""
        mixers = (mixer for stack in self._backbone.stacks() for mixer in stack.mixers())
        size = _TOKENS_ADDED if all(mixer.caches_by_slot for mixer in mixers) else 1
        ids, pool = list(job.prompt[:-1]), memory.pool
        if pool and (kept := self._reusable(memory, job, draw, can_rewind=size > 1)):
            pool.draw = draw
            pool.begin(0, job, memory.padding)
            for start in range(kept, len(ids), size):
                # The padding is written over before any token sees it.
                pool.extend(
                    [*ids[start : start + size], *[0] * size][:size], memory.padding + start
                )
        else:
            del pool
            memory.pool = None  # Its cache makes way for the next.
            pool, memory.padding = self._new_pool(job, draw)
        memory.pool, memory.ids = pool, ids
        return pool

    def _reusable(self, memory: Memory, job: Job, draw: Draw, can_rewind: bool) -> int:
        """How many of the prompt's first tokens need not be read again."""
        assert memory.pool
        pool, length, spec = memory.pool, len(job.prompt), self._backbone.spec
        kept = in_common(memory.ids, job.prompt[:-1])
        is_alike = (pool.draw.repetition_penalty is None) == (draw.repetition_penalty is None)
        is_alike &= (int(pool.rows.prompts.sum()) > spec.long_after) == (length > spec.long_after)
        # A picture is read only with a whole prompt.
        is_alike &= min(job.prompt[kept:]) >= 0
        has_room = memory.padding + length + job.limit <= pool.capacity
        is_quicker = kept == len(memory.ids) and (length - kept) * _READING_SPEED <= length
        return kept * (
            spec.supports("chats") and is_alike and has_room and (can_rewind or is_quicker)
        )

    def _new_pool(self, job: Job, draw: Draw) -> tuple[Pool, int]:
        """With room for later turns, and the padding before the prompt."""
        length = self._sizes.prompt(len(job.prompt))
        capacity = Sizes(are_fine=False).cache(0, length + length // 2 + job.limit)
        pool = Pool(self._decoder, self._decoder.weights(), draw, 1, capacity, capacity)
        pool.admit(pool.read([job.prompt], 1, length), {0: (0, job)})
        return pool, length - len(job.prompt)

    @property
    def _sizes(self) -> Sizes:
        backbone = self._backbone
        return Sizes(not backbone.hardware.is_accelerator and backbone.distribution.mesh.size == 1)

    @property
    def _decoder(self) -> Decoder:
        return self._by_block if self._sizes.are_fine else self._scanned

    def _draw(self, sampling: Sampling, stops: Stops, seed: int) -> Draw:
        return draw_of(sampling, stops, seed, self._backbone.spec.vocabulary_size)

    def _job(self, prompt: list[int], limit: int, number: int) -> Job:
        # Past this length every position is encoded anew, so the cache must be filled again.
        edge = self._backbone.spec.long_after
        limit = min(limit, edge + 1 - len(prompt)) if len(prompt) <= edge else limit
        return Job(tuple(prompt), limit, number)


def seed_of(sampling: Sampling) -> int:
    return int(hosts.gather(secrets.randbits(31) if sampling.seed is None else sampling.seed)[0])
