"""The properties can fail: each seeded bug is found by the numbers alone, and shrunk to a small case."""

import pytest
from hypothesis import Phase, find, settings
from hypothesis import strategies as st

from tests.zfx.testing.bugs import BUGS
from zfx.pipeline import built_in_passes
from zfx.testing import CheckFailure, VerificationError, cases, check, models

# To save time, the search leaves out the choices that a bug has no use for, and is steered to the rare ones it needs.
PLAIN = dict.fromkeys(("precision", "grad_dtype", "prefetch_depth", "prefetch_size", "persistence_threshold", "fuse"))
PLAIN |= dict.fromkeys(("offload_optimizer", "offload_params", "max_grad_norm"))
PLAIN |= {"model": models(max_layers=3), "ranks": st.integers(1, 4), "batches": "same", "strategy": {}, "without": ()}
PLAIN |= {"optimizer": "momentum", "micro_batches": 1, "no_sync": False}
PLAIN |= dict.fromkeys(("mesh", "reduce_dtype", "predivide", "quantize_traffic"))
NEEDS = {
    "replicas_summed_and_not_averaged": {"ranks": 2, "mesh": {"replicate": 2}},
    "local_sums_never_reduced": {"ranks": 2, "no_sync": True, "micro_batches": 2},
    "wrong_shard_offset": {"offload_optimizer": "cpu", "ranks": 2, "stage": 1, "staging_size": 1},
    "transfer_never_awaited": {"offload_optimizer": "nvme"},
    "moments_not_written_back": {"offload_optimizer": "nvme"},
    "stale_working_weights": {"precision": "bf16"},
    "unused_slot_left_unwritten": {"max_grad_norm": 0.2, "bucket_size": None},
    "collectives_swapped_for_larger_batches": {"batches": "retraced"},
}


@pytest.mark.parametrize("name", BUGS)
def test_is_caught_and_shrunk(name):
    pass_name, rule, rewrite = BUGS[name]

    def is_caught(case):
        if pass_name not in built_in_passes(case.setting()):
            return False
        try:
            check(case, replace={pass_name: rewrite}, verifier=False, each_pass=False)
        except CheckFailure:
            return True
        except Exception:
            pass  # A later pass that trips over the spoiled graph says nothing of the checker.
        return False

    verdicts = {}

    def is_known_to_be_caught(case):
        if repr(case) not in verdicts:
            verdicts[repr(case)] = is_caught(case)
        return verdicts[repr(case)]

    search = settings(max_examples=300, phases=[Phase.generate, Phase.shrink])
    case = find(cases(**PLAIN | NEEDS.get(name, {})), is_known_to_be_caught, settings=search)

    assert case.ranks <= 2 and len(case.model.layers) <= 2, case
    check(case, each_pass=False)
    if rule is None:
        with pytest.raises(CheckFailure, match=f"After the pass {pass_name},"):
            check(case, replace={pass_name: rewrite})
    else:
        with pytest.raises(VerificationError) as caught:
            check(case, replace={pass_name: rewrite})
        assert (caught.value.pass_name, caught.value.rule) == (pass_name, rule)
