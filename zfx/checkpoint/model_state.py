"""What a checkpoint takes from a live model and its process, and how a stored tensor gets back in."""

import json
import logging
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DeviceMesh

from zfx import torch_private
from zfx.checkpoint.errors import CheckpointError
from zfx.checkpoint.tensor_file import Source
from zfx.engine.compiled_model import Engine
from zfx.optim.base import GraphOptimizer
from zfx.parameters.parts import new_part, part_of
from zfx.parameters.sharded import Master, Wrapper
from zfx.quantized.detection import packed_format

logger = logging.getLogger("zfx")


class ModelState:
    """The tensors of a model, or of a rank's stages, under their names in `state_dict()`.

    A tied tensor goes by its first name.
    """

    def __init__(self, engines: list[Engine]) -> None:
        models = [engine.model for engine in engines]
        if not all(isinstance(parameter, Master) for model in models for parameter in model.parameters()):
            raise CheckpointError(
                "The model has parameters that zfx.compile didn't shard. Save and load outside zfx.gathered and "
                "forward, and finish building the model before compiling it."
            )
        names: dict[int, list[str]] = defaultdict(list)
        self.entries = {name: value for model in models for name, value in model.state_dict(keep_vars=True).items()}
        for name, value in self.entries.items():
            names[id(value)].append(name)
        masters = (pair for engine in engines for pair in engine.masters.items())
        self.parameters = {names.setdefault(id(p), [name])[0]: p for name, p in masters}
        self.buffers = {names[id(b)][0]: b for model in models for b in model.buffers() if id(b) in names}
        self.tensors = self.parameters | self.buffers
        self.names = {name: names[id(tensor)] for name, tensor in self.tensors.items()}
        self.formats = {name: found.description for name, p in self.parameters.items() if (found := packed_format(p))}
        """Of the quantized weights."""
        self.modules_with_extra_state = {
            name: module
            for model in models
            for name, module in model.named_modules()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }

    @property
    def aliases(self) -> dict[str, str]:
        return {alias: name for name, names in self.names.items() for alias in names[1:]}


def page_releaser(engines: list[Engine], optimizers: list[Any]) -> Callable[[torch.Tensor], None]:
    """Gives a function that drops the resident pages of the offload file, if any, that a local tensor is a view of."""
    buffers = [b for engine in engines for state in engine.store.states for b in (state.weight, state.master)]
    buffers += [b for each in optimizers if isinstance(each, GraphOptimizer) for b in each.moment_buffers()]
    files = {buffer.tensor.untyped_storage().data_ptr(): buffer.file for buffer in buffers if buffer.file is not None}

    def release(tensor: torch.Tensor) -> None:
        if file := files.get(tensor.untyped_storage().data_ptr()):
            file.release()

    return release


def local_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """This rank's part of a tensor, and at which element of the whole it starts."""
    with torch_private.without_torch_function():
        local = torch_private.local_tensor(tensor).detach()
    return local, part_of(tensor).start


def fill(tensor: torch.Tensor, source: Source, release: Callable[[torch.Tensor], None] = lambda _: None) -> None:
    local, start = local_rows(tensor)
    source.read_into(local, start)
    torch.autograd.graph.increment_version(local)  # All ranks see an edit, even one that holds no rows.
    release(local)


def read_sharded(source: Source, mesh: DeviceMesh | None, device: torch.device) -> torch.Tensor:
    part = new_part(source.shape, mesh)
    tensor = Wrapper(part.slot, mesh, sharded=True).plain(torch.empty(part.shape, dtype=source.dtype, device=device))
    fill(tensor, source)
    return tensor


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, spare = random.getstate()
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False)}
    state["python"] = (version, np.array(words, dtype=np.uint32), spare)
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def config_files(model: torch.nn.Module) -> dict[str, Any]:
    """What `from_pretrained` needs beside the weights. A wrapper has other names, so it gets none."""
    if not hasattr(type(model), "from_pretrained"):
        return {}
    configs: dict[str, Any] = {f"{name}.json": vars(model).get(name) for name in ("config", "generation_config")}
    try:
        files = {name: json.loads(c.to_json_string()) for name, c in configs.items() if hasattr(c, "to_json_string")}
    except (TypeError, ValueError) as error:  # No reason to lose the checkpoint.
        logger.warning("The model's config can't be written as JSON, so `zfx export` will leave it out: %s", error)
        return {}
    if "config.json" in files:
        files["config.json"]["architectures"] = [type(model).__name__]
    return files
