"""The loops that run stacks of blocks."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from kerasft.modeling.blocks import Block, Carry
from kerasft.modeling.mixer import Cache, Context
from kerasft.modeling.projection import PRODUCT
from kerasft.modeling.scope import Scope
from kerasft.modeling.stand_ins import standing_for, with_stand_ins
from kerasft.modeling.weights import Values
from kerasft.ops.attention.ring import RESULT

# The name under which a block's input can be sent to the host.
_INPUT = "block_input"
# Each mixer's key, with its variant.
_Variants = tuple[tuple[str, Hashable], ...]


def scan_lending(
    period: Sequence[Block], carry: Carry, scope: Scope, context: Context, keep_products: bool
) -> tuple[Carry, dict[int, Cache]]:
    """As `scan`, and gives by their numbers the caches that its blocks lend to later ones.

    In training only those are made, and no later scan carries them: it would keep one per block.
    """
    lenders = {b: m.layer_path.key for b in period for m in b.mixers() if m.lends_cache}
    length, given = context.positions.shape[1], carry.caches
    made = (
        {} if given else {k: b.init_caches(scope, context, length)[k] for b, k in lenders.items()}
    )
    carry = scan(
        period, carry._replace(caches=given or made or None), scope, context, keep_products
    )
    caches, last = carry.caches or {}, jnp.array(period[0].depth - 1)
    lent = {block.numbers[-1]: Cache(caches[key], last) for block, key in lenders.items()}
    return carry._replace(caches=carry.caches if given else None), lent


def scan(
    period: Sequence[Block], carry: Carry, scope: Scope, context: Context, keep_products: bool
) -> Carry:
    """Runs a block of each stack in turn, until they are used up.

    The backward pass recomputes each block from its input. With `keep_products` it keeps the
    results of matrix multiplication, and recomputes only the cheap work between them.
    """
    contexts = {key: own for block in period for key, own in block.contexts(context).items()}
    kept = (PRODUCT, RESULT) if keep_products else ()
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=kept,
        names_which_can_be_offloaded=[_INPUT] * scope.offloads,
        offload_src="device",
        offload_dst="pinned_host",
    )
    stacked = [{w.key: scope.values[w.key] for w in block.weights} for block in period]
    for values, block in zip(stacked, period, strict=True):
        if block.per_layer:
            key = block.per_layer.layer_path.key
            values[key] = scope.values[key]
    variants = [_variants(period, contexts, turn) for turn in range(period[0].depth)]
    loops = periods(variants)
    is_divided = len(loops[0]) * len(loops) > 1

    # Where a turn has several blocks, a GPU's compiler would recompute them all at once.
    apart = is_divided or (context.static_loops and len(period) > 1)

    @functools.partial(jax.checkpoint, policy=policy, prevent_cse=apart, static_argnums=(0, 1))
    def run(
        place: int, kinds: _Variants, carry: Carry, turn: Array, values: Values, stand_ins: Values
    ) -> Carry:
        own = {key: replace(contexts[key], variant=variant) for key, variant in kinds}
        if scope.offloads:
            carry = carry._replace(x=checkpoint_name(carry.x, _INPUT))
        whole = jax.lax.stop_gradient(stacked[place])
        if is_divided:  # A loop over a part of a stack would copy that part.
            values = {key: standing_for(whole[key][turn], x) for key, x in values.items()}
        if scope.widens_stacks:
            narrow = (w.key for w in period[place].weights if whole[w.key].dtype == jnp.bfloat16)
            values = {**values, **_in_turn({key: whole[key] for key in narrow}, turn, values)}
        values = with_stand_ins(period[place].weights, values, stand_ins)
        inner = replace(scope, values=values, block=period[place].number_at(turn))
        return period[place].forward(carry, inner, own, turn, context.static_loops)

    def run_turns(loop: list[range], carry: Carry, given: Any) -> tuple[Carry, None]:
        for turns, (turn, stacks) in zip(loop, given, strict=True):
            for place, values in enumerate(stacks):
                stand_ins = {key: of(turn) for key, of in scope.stand_ins.items() if key in values}
                carry = run(place, variants[turns.start], carry, turn, values, stand_ins)
        return carry, None

    for loop in loops:
        given = [every(turns, (jnp.arange(len(variants)), stacked)) for turns in loop]
        carry = jax.lax.scan(functools.partial(run_turns, loop), carry, given)[0]
    return carry


def periods(kinds: Sequence[object], start: int = 0) -> list[list[range]]:
    """Divides blocks into scans, and each scan into stacks of equal blocks, so that few compile.

    Three of one kind and one of another, six times over, are one scan of four stacks.
    """
    if not kinds:
        return []

    def covered(period: int) -> int:
        pairs = zip(kinds, kinds[period:], strict=False)
        repeated = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        return period + repeated - repeated % period

    period = max(range(1, len(kinds) + 1), key=lambda period: covered(period) - period)
    size = covered(period)
    stacks = [range(start + offset, start + size, period) for offset in range(period)]
    return [stacks, *periods(kinds[size:], start + size)]


def _variants(period: Sequence[Block], contexts: Mapping[str, Context], turn: int) -> _Variants:
    """Without static loops, a mixer tells its blocks apart as they run."""
    found = {}
    for block in period:
        for mixer in block.mixers():
            context = contexts[key := mixer.layer_path.key]
            found[key] = (
                mixer.variant(context, block.number_at(turn)) if context.static_loops else None
            )
    return tuple(found.items())


def every(turns: range, stacks: Any) -> Any:
    return jax.tree.map(lambda x: x[turns.start : turns.stop : turns.step], stacks)


def _in_turn(stacks: Values, turn: Array, same: Values) -> Values:
    """Their slices. Tied to the turn, the stacks cannot be widened whole before the loop."""
    tied = {key: jax.lax.optimization_barrier((x, turn)) for key, x in stacks.items()}
    return {key: standing_for(x[at], same[key]) for key, (x, at) in tied.items()}
