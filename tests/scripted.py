"""Stands in for a model's generator, so that a test decides what is written."""

from kerasft.generation.scheduling import Reply


def script(model, *turns):
    """Each call of the generator gives the next of these lists of ids. Gives the prompts it saw."""
    left, seen = list(turns), []

    def generate(prompts, limits, stops, sampling, batch_size):
        seen.append(prompts)
        replies = [ids[:limit] for ids, limit in zip(left.pop(0), limits, strict=True)]
        return [Reply(ids, [0.0] * len(ids), stops.end(ids)) for ids in replies]

    model.generator = generate
    return seen
