"""A checkpoint that DeepSpeed's ZeRO wrote, presented as zfx's own are.

Stages 1 and 2 flatten each parameter group and cut it into one run for each rank. Stage 3 cuts each parameter, and a
rank flattens its runs. The optimizer's moments lie as the fp32 weights do.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from zfx.checkpoint import deepspeed_files, values
from zfx.checkpoint.errors import CheckpointError, some
from zfx.checkpoint.tensor_file import Source

_OWN_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments
    lr_scheduler data_sampler random_ltd sparse_tensor_module_names csr_tensor_module_names skipped_steps global_steps
    global_samples dp_world_size mp_world_size checkpoint_parallel_dimensions ds_config ds_version
    universal_checkpoint_info"""
_MOMENTS = {"Adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "SGD": ("momentum_buffer",)}


class _Joined:
    """Flat tensors end to end."""

    def __init__(self, pieces: Iterable[torch.Tensor]) -> None:
        self.pieces = [piece.detach().reshape(-1) for piece in pieces]
        self.starts = list(itertools.accumulate((piece.numel() for piece in self.pieces), initial=0))

    def part(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        if stop > self.starts[-1]:
            raise ValueError(f"{stop} elements are needed, and {self.starts[-1]} were saved")
        index = bisect.bisect_right(self.starts, start) - 1
        while start < stop and self.starts[index] < stop:
            yield self.pieces[index][max(start - self.starts[index], 0) : stop - self.starts[index]]
            index += 1


def _source(shape: Any, pieces: Iterable[torch.Tensor]) -> Source:
    joined = _Joined(pieces)
    if joined.starts[-1] < math.prod(shape):
        raise ValueError(f"a tensor of shape {list(shape)} has only {joined.starts[-1]} elements")
    return Source(tuple(shape), joined.pieces[0].dtype if joined.pieces else torch.float32, joined.part)


class DeepSpeedCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._sources: dict[str, Source] = {}
        try:
            self._open(deepspeed_files.rank_files(path))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is in DeepSpeed's layout, but is incomplete or of a kind that zfx can't read, such as one "
            f"with NVMe offload ({type(error).__name__}: {error}). Restore it, or convert it to plain weights with "
            "DeepSpeed's zero_to_fp32.py."
        )

    def _each_rank(self, files: dict[int, Path], ranks: int) -> list[Any]:
        if missing := [str(rank) for rank in range(ranks) if rank not in files]:
            raise CheckpointError(
                f"DeepSpeed's checkpoint {self.path} lacks the files of rank {some(missing)}: copy them from all nodes."
            )
        return [deepspeed_files.read(files[rank]) for rank in range(ranks)]

    def _open(self, files: dict[str, dict[int, Path]]) -> None:
        [state] = self._each_rank(files["model"], 1)
        self._shapes: list[dict[str, Any]] = state["param_shapes"] or []
        self._ranks: list[dict[str, Any]] = []
        if self._shapes:
            counts = self._each_rank(files["optim"], 1)[0]["optimizer_state_dict"]["partition_count"]
            ranks = self._each_rank(files["optim"], max(counts) if isinstance(counts, list) else counts)
            self._ranks = [rank["optimizer_state_dict"] for rank in ranks]
        self._cuts_parameters = bool(self._ranks) and "fp32_flat_groups" in self._ranks[0]

        tensors = {name: tensor for name, tensor in state["module"].items() if isinstance(tensor, torch.Tensor)}
        self.module_state = {
            name.removesuffix("_extra_state").rstrip("."): value
            for name, value in state["module"].items()
            if name.endswith("_extra_state")
        }
        whole = set(state["buffer_names"]) if self._cuts_parameters or len(files["model"]) > 1 else tensors.keys()
        stored = {n: Source.of(t) for n, t in tensors.items() if n in whole and not n.endswith("_extra_state")}
        if self._cuts_parameters and state.get("frozen_param_shapes"):
            runs = [rank["frozen_param_fragments"] for rank in self._each_rank(files["model"], len(self._ranks))]
            stored |= {n: _source(shape, (run[n] for run in runs)) for n, shape in state["frozen_param_shapes"].items()}
        masters = "fp32_flat_groups" if self._cuts_parameters else "single_partition_of_fp32_groups"
        stored |= self._unflatten(lambda rank: rank[masters])
        self.frozen = stored.keys() - self.trained - set(state["buffer_names"]) - set(state.get("shared_params") or ())
        tied = state.get("shared_params") or {}
        self._weights = stored | {alias: stored[name] for alias, name in tied.items() if name in stored}

        self.extra = {
            "client_state": {key: value for key, value in state.items() if key not in _OWN_KEYS.split()},
            "lr_scheduler": state["lr_scheduler"],
            "steps": state["global_steps"],
            "skipped_steps": state["skipped_steps"],
            "samples": state.get("global_samples", 0),
        }

    def _unflatten(self, flats_of: Callable[[dict[str, Any]], list[Any]]) -> dict[str, Source]:
        """`flats_of(rank)` gives the flat tensors in a rank's file."""
        flats, sources = [flats_of(rank) for rank in self._ranks], {}
        if self._cuts_parameters:
            runs, start = [_Joined(own) for own in flats], 0
            for name, shape in (item for shapes in self._shapes for item in shapes.items()):
                stop = start + math.ceil(math.prod(shape) / len(runs))
                sources[name] = _source(shape, (piece for run in runs for piece in run.part(start, stop)))
                start = stop
            return sources
        for number, shapes in enumerate(self._shapes):
            group, start = _Joined(own[number] for own in flats), 0
            paddings = self._ranks[0].get("param_alignment_paddings")
            for index, (name, shape) in enumerate(shapes.items()):
                stop = start + math.prod(shape)
                sources[name] = _source(shape, group.part(start, stop))
                start = stop + (paddings[number][index] if paddings else 0)
        return sources

    def weights(self) -> dict[str, Source]:
        return self._weights

    @property
    def trained(self) -> set[str]:
        return {name for shapes in self._shapes for name in shapes}

    def source(self, key: str) -> Source:
        return self._sources[key]

    def loss_scale(self) -> dict[str, float] | None:
        scaler = vars(self._ranks[0].get("loss_scaler") or deepspeed_files.Record()) if self._ranks else {}
        if "last_overflow_iter" not in scaler:
            return None
        clean_steps = max(0, scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"]
        return {"scale": scaler["cur_scale"], "clean_steps": clean_steps, "tolerance": scaler["cur_hysteresis"]}

    def describe_optimizer(self, kind: str, groups: list[dict[str, Any]]) -> dict[str, Any]:
        """As in a manifest. DeepSpeed drops frozen parameters and empty groups, so the live `groups` give the order.

        Their "params" are the parameters by name.
        """
        key = "optimizer_state_dict" if self._cuts_parameters else "base_optimizer_state"
        if not self._ranks or not isinstance(self._ranks[0].get(key), Mapping):
            raise CheckpointError(
                f"DeepSpeed saved {self.path} at stage 0 or with elastic_checkpoint, and zfx reads the optimizer of "
                "neither: leave it out to load the weights alone."
            )
        try:
            return self._describe(key, kind, groups)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self._unreadable(error) from error

    def _describe(self, key: str, kind: str, groups: list[dict[str, Any]]) -> dict[str, Any]:
        saved_groups, states = self._ranks[0][key]["param_groups"], self._ranks[0][key]["state"]
        first: dict[str, Any] = next(iter(states.values()), {})
        family = "SGD" if "nesterov" in saved_groups[0] else "Adam" if "betas" in saved_groups[0] else None
        if family is None or first.keys() - {"step", *_MOMENTS[family]}:
            raise CheckpointError(
                f"zfx reads the state of Adam and SGD only from DeepSpeed's {self.path}: leave out the optimizer to "
                "load the weights alone."
            )
        decoupled = saved_groups[0].get("decoupled_weight_decay")  # DeepSpeed's own Adams don't record it.
        saved_kind = "AdamW" if family == "Adam" and (kind == "AdamW" if decoupled is None else decoupled) else family

        def moment(name: str) -> dict[str, Source]:
            return self._unflatten(lambda rank: [entry[name] for _, entry in sorted(rank[key]["state"].items())])

        moments = {name: moment(name) for name in _MOMENTS[family] if first.get(name) is not None}
        step = float(first.get("step", saved_groups[0].get("step", 0)))
        state: dict[str, Any] = {}
        for name in self.trained if moments else ():
            state[name] = {part: {"tensor": self._keep(f"{name}/{part}", moments[part][name])} for part in moments}
            if family == "Adam":
                state[name]["step"] = {"tensor": self._keep("step", Source.of(torch.tensor(step)))}

        # Stage 3 cuts a large group into several flat tensors.
        unmatched = {
            number: {name: None for flat in group["params"] for name in self._shapes[flat]}
            for number, group in enumerate(saved_groups)
        }
        described = []
        for group in groups:
            members = group["params"]
            number = next((n for n, shapes in unmatched.items() if shapes.keys() & members.keys()), None)
            names = [] if number is None else list(unmatched.pop(number))
            names += [name for name, p in members.items() if not p.requires_grad and name not in self.trained]
            options = {} if number is None else saved_groups[number]
            shared = {name: options[name] for name in options.keys() & {*group, "initial_lr"} - {"params"}}
            encoded = {option: values.encode(value, option, self._keep_tensor) for option, value in shared.items()}
            described.append({"parameters": names, "options": encoded})
        described += [{"parameters": list(shapes), "options": {}} for shapes in unmatched.values() if shapes]
        return {"kind": saved_kind, "groups": described, "state": state, "shared": {}}

    def _keep(self, key: str, source: Source) -> str:
        self._sources[key] = source
        return key

    def _keep_tensor(self, tensor: torch.Tensor, name: str) -> str:
        return self._keep(f"{len(self._sources)}/{name}", Source.of(tensor))
