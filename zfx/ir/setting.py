"""Everything that a pass may depend on besides the graph."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import Any

from torch.fx import Graph

from zfx.ir.cost import CostModel
from zfx.ir.layout import Bucket, Layout
from zfx.ir.state import StateSpec, adam_state
from zfx.ir.values import Tier
from zfx.options import Options


class _Level(IntEnum):
    def __repr__(self) -> str:
        """A strategy that is printed can be pasted into a test."""
        return str(self.value)


class Offloaded(_Level):
    """Which of the activations that forward saves wait on the host."""

    NONE = 0
    HIDDEN = 1
    """As many as travel behind compute."""
    ALL = 2


class Logits(_Level):
    """What callers are expected to do with the logits of a head. Any choice gives right results."""

    DEFERRED = 0
    READ = 1
    DIFFERENTIATED = 2


@dataclass(frozen=True)
class Strategy:
    """How memory is spent. It follows from the options, or from a search under the memory budget."""

    stage: int
    prefetch_depth: int
    resident: frozenset[int] = frozenset()
    """Buckets whose weights stay whole at stage 3."""
    offloaded_optimizer: frozenset[int] = frozenset()
    offloaded_weights: frozenset[int] = frozenset()
    recompute: float = 0.0
    """Of the saved bytes that backward could compute again, the share that it does. The cheapest go first."""
    undoes_checkpoints: bool = False
    tiles_all: bool = False
    """Whether blocks and attention run in tiles wherever that saves memory, and not only on long sequences."""
    offloaded_activations: Offloaded = Offloaded.NONE
    logits: Logits = Logits.DEFERRED
    tile: int | None = None
    """Tokens in a tile. If it is set, whatever can be tiled or offloaded is, however small."""
    sizes: tuple[tuple[str, int], ...] = ()
    """The symbols' values by which passes judge what pays, where calls have outgrown the one that was traced."""
    splits: bool = True
    """Whether the ranks along the inner axes share the work. Otherwise each does all of it, on whole weights."""
    sums_locally: bool = False
    """Whether gradients stay whole at stages 2 and 3 too, so that many backward passes take one reduction."""

    @classmethod
    def as_asked(cls, options: Options, layout: Layout) -> "Strategy":
        everything = frozenset(bucket.index for bucket in layout.buckets)
        resident = frozenset(bucket.index for bucket in layout.buckets if bucket.persistent)
        return cls(
            stage=options.stage if isinstance(options.stage, int) else 3,
            prefetch_depth=options.prefetch_depth,
            resident=resident,
            offloaded_optimizer=everything if options.offload_optimizer else frozenset(),
            offloaded_weights=everything - resident if options.offload_params else frozenset(),
            offloaded_activations=Offloaded.ALL if options.offload_activations else Offloaded.NONE,
        )


class Accumulation(Enum):
    """What a backward does with its gradients where there is room for sums that stay on the rank."""

    SYNCED = auto()
    LOCAL = auto()
    """Under no_sync: it adds them to the local sums."""
    FINAL = auto()
    """After no_sync: it adds them to the local sums, and reduces those."""


@dataclass(frozen=True)
class Setting:
    options: Options
    layout: Layout
    strategy: Strategy
    cost: CostModel = field(default_factory=CostModel)
    moments: InitVar[int | None] = None
    """The length of `optimizer_state`. Give it where the names aren't known."""
    tangents: frozenset[int] | None = None
    """The outputs that get a gradient. None stands for all."""
    gradients: frozenset[str] | None = None
    """The parameters whose gradient is asked for. None stands for all."""
    settled: frozenset[int] = frozenset()
    """The outputs whose tangent is all of their gradient: it includes what reaches them from other outputs."""
    probe: int | None = None
    """If set, backward gives nothing but the gradient that reaches this output from the others."""
    owned: frozenset[int] | None = None
    """The buckets that this graph gathers and reduces. The caller lends it other weights. None stands for all."""
    optimizer_state: tuple[StateSpec, ...] = adam_state()
    accumulation: Accumulation = Accumulation.SYNCED

    def __post_init__(self, moments: int | None) -> None:
        if moments is not None and moments != len(self.optimizer_state):
            object.__setattr__(self, "optimizer_state", adam_state(moments))

    def but(self, **changes: Any) -> "Setting":
        return replace(self, moments=changes.pop("moments", None), **changes)

    def owns(self, bucket: Bucket) -> bool:
        return self.owned is None or bucket.index in self.owned

    def shards_weights(self, bucket: int) -> bool:
        return self._is_split(bucket) or (self.strategy.stage == 3 and bucket not in self.strategy.resident)

    def shards_gradients(self, bucket: int) -> bool:
        """Offloaded gradients stream to the host shard by shard, so stage 1 doesn't keep those whole either."""
        by_stage = self.strategy.stage >= 2 and not self.strategy.sums_locally
        return by_stage or bucket in self.strategy.offloaded_optimizer or self._is_split(bucket)

    def _is_split(self, bucket: int) -> bool:
        """A rank computes with just a block of such a bucket, so from stage 1 on it holds nothing of it whole."""
        return self.strategy.stage > 0 and self.layout.buckets[bucket].axis is not None

    @property
    def gathers_weights(self) -> bool:
        """Whether forward and backward may have to."""
        return self.strategy.stage == 3 or any(map(self._is_split, range(len(self.layout.buckets))))

    def gathers_master(self, bucket: int) -> bool:
        """Whether no 16-bit shard is kept beside the master. It pays only where it saves a transfer between tiers."""
        home = self.layout.buckets[bucket]
        on_device = self.weight_tier(bucket) is self.optimizer_tier(bucket) is Tier.DEVICE
        return self.shards_weights(bucket) and on_device and home.trainable and home.dtype != home.master_dtype

    def optimizer_tier(self, bucket: int) -> Tier:
        offloaded = bucket in self.strategy.offloaded_optimizer
        return Tier(self.options.offload_optimizer or "cpu") if offloaded else Tier.DEVICE

    def weight_tier(self, bucket: int) -> Tier:
        offloaded = bucket in self.strategy.offloaded_weights and self.shards_weights(bucket)
        return Tier(self.options.offload_params or "cpu") if offloaded else Tier.DEVICE


Setting.moments = property(lambda setting: len(setting.optimizer_state))  # type: ignore[attr-defined]
Pass = Callable[[Graph, Setting], Graph]
"""A pass is handed a graph of its own, which it may edit and return."""
