"""A machine as data. Passes and the simulator read it; neither looks at the real one."""

from dataclasses import dataclass

from zfx.ir.layout import Bucket
from zfx.ir.mesh import Axes, Mesh

SMALLEST_KEPT_GRADIENT = 2 << 20  # bytes. On the CPU, larger ones are kept between steps to save their page faults.
SMALLEST_UNPACKED = 1 << 19  # elements. Below this, a message for each parameter costs more than a copy.


@dataclass(frozen=True)
class CostModel:
    """Sustained rates, per rank and second. The defaults are of the order of one CPU core with gloo."""

    name: str = "cpu"
    memory_bytes: float | None = None
    flops_16bit: float = 3e11
    flops_32bit: float = 1e11
    memory_bandwidth: float = 2e10
    launch_seconds: float = 5e-6
    link_bandwidth: float = 2e9
    link_latency: float = 1e-4
    host_link_bandwidth: float = 1e10
    host_memory_bandwidth: float = 2e10
    disk_bandwidth: float = 1e9
    native_collectives: bool = False
    """Whether the backend's own all-gather and reduce-scatter are used, which need rank-major buffers."""
    ranks_per_node: int = 1
    node_bandwidth: float = 2e9
    """Between the ranks of one node. `link_bandwidth` is that of a ring through all ranks."""
    network_bandwidth: float = 2e9
    """Of all a node's network cards together."""

    @property
    def overlaps_kernels(self) -> bool:
        """A GPU runs the kernels of two streams side by side. On a CPU rank they would share the same cores."""
        return self.native_collectives

    def bandwidth_along(self, mesh: Mesh, axes: Axes) -> float:
        """Of a rank, while every group along these axes communicates."""
        ranks, node = mesh.size(*mesh.axes), self.ranks_per_node
        if ranks <= node or mesh.size(*axes) == ranks:
            return self.link_bandwidth
        stride = mesh.stride(axes[-1])
        if not node % (stride * mesh.size(*axes)):
            return self.node_bandwidth
        if stride == 1:
            return self.link_bandwidth
        # A node's ranks belong to several rings, which share its network.
        return min(self.node_bandwidth, self.network_bandwidth / min(stride, node))


def is_rank_major(bucket: Bucket) -> bool:
    """Whether a whole buffer is already one shard after another."""
    return bucket.ways == 1 or (len(bucket.slots) == 1 and bucket.slots[0].chunk == bucket.shard_numel)


def is_packed(bucket: Bucket, native: bool) -> bool:
    """Whether a bucket is rearranged for the wire. Otherwise each parameter travels from and to its own place."""
    return not is_rank_major(bucket) and (native or bucket.whole_numel < SMALLEST_UNPACKED)


def gather_scratch(bucket: Bucket, native: bool) -> int:
    """Elements of work space for gathering a bucket."""
    return bucket.whole_numel if is_packed(bucket, native) else 0


def reduce_scratch(bucket: Bucket, native: bool) -> int:
    """Elements of work space for reducing a bucket."""
    return gather_scratch(bucket, native) + (0 if native else bucket.shard_numel * (bucket.ways - 1))
