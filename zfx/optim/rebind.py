"""Lets an optimizer train the compiled model, though it was built before `zfx.compile` or has loaded its state."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zfx.errors import ZfxError
from zfx.optim.kinds import is_elementwise
from zfx.parameters.parts import is_flat
from zfx.parameters.pickling import is_unpickled, refuse_other_rows
from zfx.parameters.references import Reference, master_of
from zfx.parameters.sharded import Master, distribute_like
from zfx.parameters.tensors import Derived

# torch's elementwise optimizers keep these as plain scalars, even for a parameter that is a scalar itself.
COUNTERS = {"step", "mu_product", "eta", "mu"}


def outside_parameters() -> ZfxError:
    return ZfxError(
        "The optimizer has parameters outside the compiled model, whose gradients nobody averages over ranks. "
        "Put them in a module and compile that too."
    )


def follow_compile(optimizer: torch.optim.Optimizer) -> None:
    new_ids = {}
    for group in optimizer.param_groups:
        for position, original in enumerate(group["params"]):
            if type(original) not in (Reference, DTensor) or master_of(original) is original:
                continue
            master = group["params"][position] = master_of(original)
            new_ids[id(original)] = id(master)
            if original in optimizer.state:
                state = optimizer.state[master] = optimizer.state.pop(original)
                optimizer.state[master] = {key: _like_master(key, state[key], master, optimizer) for key in state}
    for table in vars(optimizer).values() if new_ids else ():
        if isinstance(table, dict):  # It may know its parameters by their ids.
            table.update({new_ids[key]: item for key, item in table.items() if type(key) is int and key in new_ids})


def follow_load(optimizer: torch.optim.Optimizer) -> None:
    """Shards the whole state that an elementwise optimizer has loaded, and checks the rows of what is sharded."""
    loaded = [
        (master, key, value)
        for master, state in optimizer.state.items()
        if isinstance(master, Master) and isinstance(master, DTensor)
        for key, value in state.items()
        if (is_unpickled(value) or type(value) is torch.Tensor) and key not in COUNTERS
    ]
    refuse_other_rows((f"The optimizer's {key}", value, master) for master, key, value in loaded)
    for master, key, value in loaded:
        if isinstance(value, DTensor):
            value = optimizer.state[master][key] = distribute_like(value, master) if is_flat(master) else value
            value.__class__ = Derived
        elif value.shape == master.shape:
            optimizer.state[master][key] = _like_master(key, value, master, optimizer)


def _like_master(key: str, value: Any, master: torch.Tensor, optimizer: torch.optim.Optimizer) -> Any:
    if not isinstance(value, torch.Tensor) or key in COUNTERS or (master.dim() and not value.dim()):
        return value
    value = value.to(master.dtype)
    is_sharded = isinstance(master, DTensor) and value.shape == master.shape and is_elementwise(optimizer)
    return distribute_like(value, master).clone() if is_sharded else value.to(master.device)
