"""The settings that a family's config reader shares with layers. They need no Keras."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class RotarySource(NamedTuple):
    """The main settings that a config gave, for formats that hold those and not the frequencies."""

    kind: str = "default"
    base: float = 10_000.0
    factor: float = 1.0
    original_length: int = 1


@dataclass(frozen=True)
class Rotary:
    # The angle per position for each pair of features. Any further ones in a head do not turn.
    frequencies: tuple[float, ...]
    # Multiplies the features that turn.
    scale: float = 1.0
    # Take the place of `frequencies` throughout an example that is longer than `long_after`.
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0
    # Stored references are named by this class's text, so that leaves this out.
    source: RotarySource = field(default=RotarySource(), repr=False, compare=False)


@dataclass(frozen=True)
class Mixture:
    experts: int
    # How many of them each token goes to, and whether their shares are scaled to add up to one.
    chosen: int
    normalised: bool
    # Of each expert's MLP.
    width: int
    loss_coefficient: float
    # The blocks that have a plain MLP instead.
    dense_blocks: tuple[int, ...] = ()
    # Stored references are named by this class's text, so that leaves out the fields below.
    router_bias: bool = field(default=False, repr=False)
    # Makes it DeepSeek's router, which scores by a sigmoid: its groups, and how many a token uses.
    groups: tuple[int, int] | None = field(default=None, repr=False)
    # Multiplies the gates.
    scale: float = field(default=1.0, repr=False)
    # Of an expert that every token goes to; and whether that has a gate too.
    shared_width: int = field(default=0, repr=False)
    gates_shared: bool = field(default=False, repr=False)
    # Whether its blocks have a plain MLP as well, as Gemma 4's do.
    beside_mlp: bool = field(default=False, repr=False)

    @property
    def share(self) -> float:
        return self.chosen / self.experts


class Clamp(NamedTuple):
    limit: float
    # Multiplies the gate inside its sigmoid.
    sharpness: float


class Latent(NamedTuple):
    # The sizes of the vectors that keys and values come from, and queries if they have one.
    rank: int
    query_rank: int | None
    # The features of a key that turn, which all heads share; and whether each pair is adjacent.
    rotary_dim: int
    interleaved: bool
    value_dim: int


class PerLayer(NamedTuple):
    # The table's rows, and each block's part of a row.
    entries: int
    size: int
    activation: Activation


@dataclass(frozen=True)
class ConvolutionSettings:
    size: int
    bias: bool = False


@dataclass(frozen=True)
class RecurrenceSettings:
    # The heads of a group share their queries and keys.
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    convolution: ConvolutionSettings
    norm_epsilon: float


@dataclass(frozen=True)
class DeltaNetSettings:
    sizes: RecurrenceSettings
    # Whether two projections give all its inputs, each group's in turn.
    fused: bool


@dataclass(frozen=True)
class MambaSettings:
    sizes: RecurrenceSettings
    bias: bool
    step_limits: tuple[float, float]
    # If set, a random model's last projection starts narrower by the root of this.
    depth: int | None = None


MixerSettings = ConvolutionSettings | DeltaNetSettings | MambaSettings
