"""Adam's rule, on exact moments and on 8-bit ones."""

from typing import Any

import torch

from zfx.errors import OptionError
from zfx.ir.state import ADAM_8BIT_STATE, adam_state
from zfx.optim.base import GraphOptimizer
from zfx.optim.moments import key_of
from zfx.optim.rebind import follow_compile
from zfx.parameters.sharded import Master
from zfx.runtime.kernels import Adam8Rule, AdamRule


class AdamFamily(GraphOptimizer):
    moments = adam_state(3)

    def rule(self, group: dict[str, Any]) -> AdamRule:
        beta1, beta2 = map(float, group["betas"])
        decay, decoupled = float(group["weight_decay"]), group["decoupled_weight_decay"]
        return AdamRule(beta1, beta2, float(group["eps"]), decay, decoupled, group["amsgrad"], group["maximize"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for entry in state_dict["state"].values():
            if entry.keys() - {"step"} and not entry.keys() >= {"exp_avg", "exp_avg_sq"}:
                raise OptionError(
                    f"This state has {', '.join(sorted(entry))} in the place of exp_avg and exp_avg_sq, so it is "
                    f"another library's. Load the weights alone, and let {type(self).__name__} start anew."
                )
        super().load_state_dict(state_dict)


class EightBitAdam(AdamFamily):
    """`state` holds codes. What leaves the optimizer holds their values, under torch's names."""

    moments = ADAM_8BIT_STATE

    def rule(self, group: dict[str, Any]) -> Adam8Rule:
        if group["amsgrad"]:
            raise OptionError("AdamW8bit has no third moment: leave out amsgrad=True, or use zfx.optim.AdamW.")
        return Adam8Rule(**vars(super().rule(group)))

    def _with_values(self, parameter: Any, entry: dict[str, Any]) -> dict[str, Any]:
        entry = dict(entry)
        for spec, binding in self.coded(parameter).items():
            del entry[key_of(spec)]
            home, slot = parameter.zfx_home
            entry[spec.name] = home.wrappers[slot].plain(binding.values(spec))
            binding.store.release_pages()
        return entry

    def _numbered(self, state_dict: dict[str, Any]) -> dict[Any, torch.Tensor]:
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        return dict(zip(numbers, (p for group in self.param_groups for p in group["params"]), strict=False))

    def __getstate__(self) -> dict[str, Any]:
        state = self.state.copy()
        state.update({parameter: self._with_values(parameter, entry) for parameter, entry in self.state.items()})
        return super().__getstate__() | {"state": state}

    def state_dict(self) -> dict[str, Any]:
        packed = super().state_dict()
        for number, parameter in self._numbered(packed).items():
            if number in packed["state"]:
                packed["state"][number] = self._with_values(parameter, packed["state"][number])
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would first widen every moment to fp32, for which there may be no room."""
        follow_compile(self)
        state, parameters, held = dict(state_dict["state"]), self._numbered(state_dict), {}
        self._refuse_other_rows(state_dict)
        for number, parameter in parameters.items():
            if isinstance(parameter, Master) and parameter.requires_grad and "exp_avg" in state.get(number, ()):
                held[number] = {name: state[number][name] for name in self.moment_names}
                state[number] = state[number] | dict.fromkeys(self.moment_names)
        super().load_state_dict(state_dict | {"state": state})
        for number, moments in held.items():
            self.state[parameters[number]].update(moments)
        self.materialize_state(parameters[number] for number in held)
