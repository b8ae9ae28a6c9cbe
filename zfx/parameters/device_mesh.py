"""The `DeviceMesh` that parameters lie on, and the sizes that one stands for."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh

from zfx.errors import OptionError
from zfx.ir.mesh import REPLICATE, SHARD, Mesh
from zfx.options import MESH_AXES
from zfx.runtime.comm.groups import World, group_of

# Each makes process groups, so models share them.
_GRIDS: "weakref.WeakKeyDictionary[World, dict[int, DeviceMesh]]" = weakref.WeakKeyDictionary()


def axis_sizes(mesh: Any) -> Any:
    """`mesh=` as an option. A DeviceMesh of one dimension shards, unless it is named for another axis."""
    if not isinstance(mesh, DeviceMesh):
        return mesh
    names = mesh.mesh_dim_names or ()
    if mesh.ndim == 1:
        return {names[0]: mesh.size()} if names and names[0] in MESH_AXES and names[0] != SHARD else None
    if not names or list(names) != [axis for axis in MESH_AXES if axis in names]:
        raise OptionError(
            f"A DeviceMesh of several dimensions needs mesh_dim_names from {MESH_AXES}, in that order, not "
            f'{mesh.mesh_dim_names}. Name them so, or pass its data-parallel part, as in mesh["dp"].'
        )
    if (ranks := mesh.mesh.flatten().tolist()) != sorted(ranks):
        raise OptionError(f"The ranks of the mesh {mesh.mesh.tolist()} must ascend: build it with init_device_mesh.")
    return dict(zip(names, mesh.shape, strict=True))


def state_mesh(given: DeviceMesh | None, mesh: Mesh, world: World) -> DeviceMesh | None:
    """The world's ranks, with a dimension for replicas if there are several. All ranks call it."""
    replicas, names = mesh.size(REPLICATE), (REPLICATE, SHARD)
    if given is None or given.mesh_dim_names == names or (given.ndim == 1 and replicas == 1):
        return given
    if replicas not in (grids := _GRIDS.setdefault(world, {})):
        ranks = given.mesh.reshape(replicas, -1)
        if replicas == 1:
            grids[replicas] = DeviceMesh.from_group(group_of(given), given.device_type)
        elif world.size == dist.get_world_size():
            grids[replicas] = DeviceMesh(given.device_type, ranks, mesh_dim_names=names)
        else:  # The constructor would need all ranks of the job to make the same groups.
            groups = [world.new_group(mesh.groups(axis), dist.get_backend_config(group_of(given))) for axis in names]
            grids[replicas] = DeviceMesh.from_group(groups, given.device_type, ranks, mesh_dim_names=names)
    return grids[replicas]
