"""The [step](#step) job at stage 3, in a network namespace whose loopback device `tc` caps. The ranks share that one
link. Bytes sent are the kernel's count for a rank and step, headers included. It needs iproute2, and root or
`unshare --map-root-user`.
"""

from dataclasses import replace

from benchmarks.jobs import step

JOB = replace(
    step.JOB,
    settings=step.JOB.settings | {"systems": ["zfx", "fsdp2", "deepspeed"], "stage": 3, "own_network": True},
    cases={"4-gbit": {"link_gbit": 4}},
)
