"""The `DeviceMesh` that parameters lie on, and the sizes that one stands for."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

from zfx.errors import OptionError
from zfx.ir.mesh import REPLICATE
from zfx.options import MESH_AXES
from zfx.runtime.comm.groups import World

# Each makes process groups, so models share them.
_GRIDS: "weakref.WeakKeyDictionary[World, dict[int, DeviceMesh]]" = weakref.WeakKeyDictionary()


def axis_sizes(mesh: Any) -> Any:
    """`mesh=` as an option. A DeviceMesh of one dimension shards, unless it is named for replicas."""
    if not isinstance(mesh, DeviceMesh):
        return mesh
    names = mesh.mesh_dim_names
    if mesh.ndim == 1:
        return {REPLICATE: mesh.size()} if names == (REPLICATE,) else None
    if names != MESH_AXES:
        raise OptionError(
            f"A DeviceMesh of several dimensions needs mesh_dim_names={MESH_AXES}, in that order, not {names}. "
            'Name them so, or pass its data-parallel part, as in mesh["dp"].'
        )
    if (ranks := mesh.mesh.flatten().tolist()) != sorted(ranks):
        raise OptionError(f"The ranks of the mesh {mesh.mesh.tolist()} must ascend: build it with init_device_mesh.")
    return dict(zip(names, mesh.shape, strict=True))


def with_replicas(mesh: DeviceMesh | None, replicas: int, world: World) -> DeviceMesh | None:
    """The world's ranks, with a dimension for replicas if there are several. All ranks call it."""
    if mesh is None or mesh.ndim > 1 or replicas == 1:
        return mesh
    if replicas not in (grids := _GRIDS.setdefault(world, {})):
        ranks = mesh.mesh.view(replicas, -1)
        if world.size == dist.get_world_size():
            grids[replicas] = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=MESH_AXES)
        else:  # It is `mesh["replicate"]`. The constructor would need all ranks of the job to make the same groups.
            groups = [mesh.get_group(), dist.new_group([dist.get_rank()], use_local_synchronization=True)]
            grids[replicas] = DeviceMesh.from_group(groups, mesh.device_type, ranks, mesh_dim_names=MESH_AXES)
    return grids[replicas]
