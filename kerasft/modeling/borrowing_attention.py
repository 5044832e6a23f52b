"""Attention over the keys and values of an earlier block, as in Gemma 4's last blocks."""

from jax import Array

from kerasft.modeling.attention import Attention, AttentionSettings
from kerasft.modeling.cost import Conditions, Cost
from kerasft.modeling.mixer import Cache, Context
from kerasft.modeling.norm import Norm
from kerasft.modeling.paths import LayerPath
from kerasft.modeling.projection import Projection
from kerasft.modeling.scope import Scope


class BorrowingAttention(Attention):
    def __init__(
        self, path: LayerPath, width: int, settings: AttentionSettings, lender: int
    ) -> None:
        super().__init__(path, width, s := settings, has_projections=False)
        assert s.key_norm
        self._lender, embed, queries = lender, ("embed", width), ("heads", s.heads * s.head_dim)
        self.query = Projection(path / "query", embed, queries, s.bias)
        self.query_norm = Norm(path / "query_norm", ("head_dim", s.head_dim), s.key_norm)
        self.out = Projection(path / "out", queries, embed, s.output_bias)

    def init_cache(self, scope: Scope, context: Context, capacity: int) -> dict[str, Array]:
        return {}

    def cache_bytes(self, capacity: int, itemsize: int) -> int:
        return 0

    def forward(
        self, x: Array, scope: Scope, context: Context, cache: Cache | None
    ) -> tuple[Array, Cache | None]:
        query = self._by_head(self.query.forward(x, scope), scope, self.settings.head_dim)
        query = self._positioned(self.query_norm.forward(query, scope), scope, context)
        lent = context.lent[self._lender]
        if context.decoding:
            mixed = self._attend_to_cache(query, scope, context, lent)
        else:
            key = lent.read("keys").transpose(0, 3, 1, 2)[:, : x.shape[1]]
            value = lent.read("values").swapaxes(1, 2)[:, : x.shape[1]]
            mixed = self._attend((query, key, value), scope, context, context.mask)
        return self._combine(mixed, scope), cache

    def cost(self, conditions: Conditions) -> Cost:
        queries = self.settings.heads * self.settings.head_dim / conditions.mesh.tensor
        return super().cost(conditions)._replace(kept=2 * queries)
