"""`ZeroStrategy`: Lightning's DDP strategy, with a compiled model in place of the wrapper."""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn

import zfx
from zfx.capture.interception import Interception
from zfx.engine.compiled_model import Engine
from zfx.errors import OptionError
from zfx.integrations.deepspeed.document import Source
from zfx.integrations.deepspeed.in_graph import move_into_graph
from zfx.integrations.lightning.groups import GroupedStrategy
from zfx.integrations.loops import read_loop_config
from zfx.ir.mesh import SAME_BATCH

_PRECISIONS = {"bf16-mixed": "bf16", "bf16-true": "bf16", "16-mixed": "fp16", "16-true": "fp16"}
_IN_SHARDS = "zfx_in_shards"
"""For each dict in a checkpoint, the entries that are the module's own state, which only the shards hold."""


class ZeroStrategy(GroupedStrategy):
    """A Lightning strategy. `zero_config` is a DeepSpeed config, a dict or a path. The rest are `DDPStrategy`'s."""

    strategy_name = "zfx"

    def __init__(self, zero_config: Source, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self._start_method != "popen":
            raise OptionError(
                "ZeroStrategy can't hand a sharded model back to a parent process: leave out start_method."
            )
        self._source = zero_config
        self._is_sharded_checkpoint = False
        self._own_state: dict[str, Any] = {}
        """What hooks were given as the module's state dict, while a checkpoint is saved or loaded."""

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        model = self.lightning_module
        if hasattr(self.precision_plugin, "scaler"):  # A compiled model scales its loss itself.
            self.precision_plugin.scaler = None
        if Interception.of(model) is None:
            self._compile(model, trainer)
        self._form_groups(Engine.of(model).layout.mesh.size(*SAME_BATCH))
        model.to(self.root_device)  # It moves nothing, and tells the module its `device`.
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                move_into_graph(optimizer)
        self.setup_precision_plugin()

    def _compile(self, model: Any, trainer: Any) -> None:
        precision = _PRECISIONS.get(self.precision_plugin.precision)
        config = read_loop_config(
            self._source, self.world_size, trainer.accumulate_grad_batches, precision, trainer.gradient_clip_val or 0.0
        )
        if self._layer_sync:
            self._layer_sync.apply(model)
        if self.precision_plugin.precision == "64-true":
            self.precision_plugin.convert_module(model)
        zfx.compile(model, **config.compile_options())

    def block_backward_sync(self) -> contextlib.AbstractContextManager:
        return self.lightning_module.no_sync()

    def on_predict_end(self) -> None:
        """Lightning doesn't pad predictions, so a rank that is done may have to help the others with a last batch."""
        Engine.of(self.lightning_module).world.sync.together("the end of trainer.predict")

    def teardown(self) -> None:
        """The shards stay where they are, for the next `fit` or `test`."""
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    # A checkpoint is a folder from `zfx.save`. Its `extra` has the rest of Lightning's state, so both change at once.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._own_state = self.lightning_module.state_dict()
        return dict(self._own_state)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise OptionError("ZeroStrategy saves to a folder on a mounted file system: leave out storage_options.")
        own, self._own_state = self._own_state, {}
        torch.save(_without(own, checkpoint), pickled := io.BytesIO())
        optimizers = self.optimizers if "optimizer_states" in checkpoint else None
        zfx.save(filepath, self.lightning_module, optimizers, torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._is_sharded_checkpoint = Path(checkpoint_path).is_dir()
        if not self._is_sharded_checkpoint:  # From another strategy, with whole tensors.
            return super().load_checkpoint(checkpoint_path, weights_only)
        model = self.lightning_module
        optimizers = self.optimizers if model.trainer.state.fn == TrainerFn.FITTING else None
        pickled = zfx.load(checkpoint_path, model, optimizers, strict=model.strict_loading)
        if not isinstance(pickled, torch.Tensor):
            raise OptionError(f"ZeroStrategy didn't save {checkpoint_path}: load it with zfx.load, in on_fit_start.")
        checkpoint = torch.load(io.BytesIO(pickled.numpy().tobytes()), "cpu", weights_only=weights_only)
        own = model.state_dict()
        if checkpoint.get("state_dict"):  # A hook saved other weights, such as an average, which will overwrite these.
            own = {name: value.clone() if torch.is_tensor(value) else value for name, value in own.items()}
        for key, names in checkpoint.pop(_IN_SHARDS, {}).items():
            checkpoint[key].update({name: own[name] for name in names if name in own})
        self._own_state = own
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        own, self._own_state = self._own_state, {}
        if not self._is_sharded_checkpoint:
            super().load_model_state_dict(checkpoint, strict)
        elif changed := _without(own, checkpoint).get("state_dict"):
            super().load_model_state_dict({"state_dict": own | changed}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self._is_sharded_checkpoint:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)


def _without(own: dict[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Hooks may move the module's state dict to another key, or replace some of its entries."""
    rest = {**checkpoint, _IN_SHARDS: {}}
    for key, part in checkpoint.items():
        if isinstance(part, dict) and (names := [name for name in own if name in part and part[name] is own[name]]):
            rest[_IN_SHARDS][key], rest[key] = names, dict(part)
            for name in names:
                del rest[key][name]
    return rest
