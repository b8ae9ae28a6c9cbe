"""Tells a call that every rank makes from one that a rank makes alone, which no collective can do."""

import time

from zfx.runtime.agreement import digest, lost_contact
from zfx.runtime.world import World


def all_attend(world: World, doing: str, patience: float) -> bool:
    """Whether all ranks come here within `patience` seconds of each other. Those that come get the same answer.

    One value in the store has the number of full meetings so far, and a bit for each rank that waits for the next.
    """
    if world.size == 1:
        return True
    key, own, everyone = f"zfx/roll call/{digest(doing)}", 1 << world.rank, (1 << world.size) - 1
    store = world.agreement.group.get_group_store()

    def swap(old: int, new: int) -> int:
        """Gives the value, which is `new` if it was `old`."""
        return int(store.compare_set(key, f"{old:x}", f"{new:x}"), 16)

    deadline = time.monotonic() + patience
    try:
        state = int(store.compare_set(key, "", "0"), 16)
        meetings = state >> world.size
        while state >> world.size == meetings and not state & own:
            # With the last bit set, adding one counts the meeting and clears them all.
            state = swap(state, (state | own) + ((state | own) & everyone == everyone))
        while state >> world.size == meetings and state & own:
            time.sleep(0.002)
            state = swap(state, state & ~own if time.monotonic() > deadline else state)
    except RuntimeError as error:
        raise lost_contact(doing, error) from error
    return state >> world.size != meetings
