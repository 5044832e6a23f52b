"""Everything that decides a decoder's maths."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from kerasft.errors import InputError, require_at_least

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Spec:
    vocabulary_size: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context_length: int
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    activation: Activation
    gated_mlp: bool
    tied_head: bool
    query_scale: float
    # The angle per position for each pair of a head's features. `None` means learned positions.
    rotary_frequencies: tuple[float, ...] | None
    attention_bias: bool = False
    mlp_bias: bool = False
    fused_qkv: bool = False
    # Whether block `n`, counted from 1, also divides its attention scores by `n`.
    scale_by_depth: bool = False
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0
    # Never applied: it is kept so that training can say so.
    attention_dropout: float = 0.0
    initializer_range: float = 0.02

    @property
    def position_limit(self) -> int | None:
        """The length past which the model has no position to give a token."""
        return None if self.rotary_frequencies else self.context_length

    def require_length(self, length: int) -> None:
        if self.position_limit and length > self.position_limit:
            raise InputError(
                f"This model has {self.position_limit:,} learned positions, but an example has "
                f"{length:,} tokens. Set max_length to {self.position_limit} or less."
            )

    def require_token(self, token_id: int) -> None:
        if not 0 <= token_id < self.vocabulary_size:
            raise InputError(
                f"Token ids must be from 0 to {self.vocabulary_size - 1:,}. Received: "
                f"{token_id:,}. Use this model's tokenizer, and add tokens with model.add_tokens."
            )


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    # Projections by their names in transformers, such as `q_proj`.
    target_modules: tuple[str, ...]
    # The tokens whose rows in the embedding and the head train too.
    token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.rank, int) or self.rank < 1:
            raise InputError(f"The LoRA rank must be a whole number from 1. Received: {self.rank}.")
        require_at_least("LoRA dropout", self.dropout, 0)
        if not self.alpha > 0 or self.dropout >= 1:
            raise InputError(
                "LoRA alpha must be above 0, and its dropout below 1. "
                f"Received: alpha={self.alpha}, dropout={self.dropout}."
            )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def as_json(self) -> dict[str, Any]:
        """Stored runs are compared by this, so what they lack is left out while it is unused."""
        return {name: value for name, value in asdict(self).items() if value != ()}
