"""`zfx plan`: compare stages and meshes for a Hugging Face model, from its config, and find what makes it fit."""

import argparse
import gc
import math

from rich.console import Console
from rich.table import Column, Table

from zfx.cli.demo import positive
from zfx.cli.plan.advice import advise, flag, rank_meshes
from zfx.cli.plan.job import AUTO, COMFORTABLE_SHARE, Estimator, Job
from zfx.cli.plan.model import ALL_LINEAR, load_without_weights
from zfx.cli.plan.search import INDISTINGUISHABLE, SEQUENCE_MULTIPLE, longest_sequence
from zfx.errors import OptionError
from zfx.ir.mesh import SHARD
from zfx.ir.values import Tier
from zfx.options import DTYPES, MESH_AXES
from zfx.planning.simulate.profiles import BUILT_IN
from zfx.quantized.detection import quantized_weights
from zfx.report.planner import MOMENTS
from zfx.report.report import Report, check_format
from zfx.report.step import Step
from zfx.report.summary import ROWS, aligned, counted, duration, largest_table, opaque_remarks, size

__all__ = ["configure", "load_without_weights", "run"]

STAGES = ("0", "1", "2", "3")
TIERS = ("cpu", "nvme")
RARE_COLLECTIONS = 200_000  # new objects between two
OPTIMIZER_NAMES = {
    "adamw": "AdamW",
    "adamw8bit": "AdamW8bit",
    "adam": "Adam",
    "amsgrad": "AMSGrad",
    "muon": "Muon",
    "sgd": "SGD",
    "sgd-momentum": "SGD with momentum",
}
UNQUANTIZED = "The config asks for quantized weights. Only bitsandbytes' are planned so, and only if it is installed."


def _length(word: str) -> int | str:
    return word if word == "max" else positive(word)


def _mesh(text: str) -> dict[str, int] | str:
    if text == AUTO:
        return text
    pairs = [item.partition("=") for item in text.split(",")]
    if not all(size.strip().isdecimal() for _, _, size in pairs):
        raise argparse.ArgumentTypeError(f"must be sizes of axes, as in shard=8,tensor=2, or auto, not {text!r}")
    sizes = {axis.strip(): int(size) for axis, _, size in pairs}
    if len(sizes) < len(pairs):
        raise argparse.ArgumentTypeError(f"must name each axis once, not {text!r}")
    if "pipeline" in sizes:
        raise argparse.ArgumentTypeError("pipelines aren't planned: leave that axis out")
    return sizes


def _tp_plan(text: str) -> dict[str, str]:
    pairs = [[word.strip() for word in item.split("=")] for item in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise argparse.ArgumentTypeError(f"must be modules with styles, as in up=colwise,down=rowwise, not {text!r}")
    return {pair[0]: pair[1] for pair in pairs}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face language model: its name, folder or config.json")
    add("--ranks", type=positive, default=8, help="default: 8")
    add("--mesh", type=_mesh, metavar="AXIS=N,...", help="such as shard=8,tensor=2, or auto to rank those that fit")
    add("--expert-parallel", type=positive, metavar="N", help="split the experts over N of the ranks that shard")
    add("--tp-plan", type=_tp_plan, metavar="MODULE=STYLE,...", help="for the tensor axis (default: the model's own)")
    add("--seq", type=_length, help="tokens in a sequence, or max for the most that fit (default: up to 2048)")
    add("--batch", type=positive, help="sequences in the micro-batch that a rank is given (default: 1)")
    add("--device", default="h100", help=f"one of {', '.join(BUILT_IN)}, or a profile's JSON file (default: h100)")
    add("--deepspeed", metavar="FILE", help="a DeepSpeed config, for what the flags leave open")
    add("--stages", nargs="+", choices=(*STAGES, "auto"), help="default: all that allow the other options")
    add("--precision", choices=DTYPES, help="default: bf16")
    add("--grad-dtype", choices=DTYPES, help="in which gradients accumulate (default: fp32)")
    add("--reduce-dtype", choices=DTYPES, help="in which gradients travel (default: the precision)")
    add("--quantize-traffic", action="store_true", default=None, help="gather and reduce in int8")
    add("--optimizer", type=str.lower, choices=MOMENTS, help="default: adamw")
    add("--lora", type=positive, metavar="RANK", help="train only LoRA adapters of this rank")
    add("--lora-targets", nargs="+", metavar="MODULE", help=f"such as q_proj v_proj (default: {ALL_LINEAR})")
    add("--accumulate", action="store_true", help="plan for gradient accumulation, which holds gradients in forward")
    add("--checkpointing", action="store_true", help="use the model's gradient checkpointing")
    add("--fuse", action="store_true", default=None, help="fuse compute with Inductor")
    add("--offload-optimizer", choices=TIERS)
    add("--offload-params", choices=TIERS)
    add("--offload-activations", choices=("cpu",))
    add("--memory-budget", metavar="SIZE", help="device memory per rank, such as 70GiB")
    add("--save", metavar="FILE", help="write the chosen stage's report: .html, .json (Perfetto) or .txt")


def run(arguments: argparse.Namespace) -> int:
    # Every graph that was tried lives on, so at its usual rate the collector would take a third of the time.
    thresholds = gc.get_threshold()
    gc.set_threshold(RARE_COLLECTIONS)
    try:
        return _run(arguments)
    finally:
        gc.set_threshold(*thresholds)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.lora_targets and not arguments.lora:
        raise OptionError("--lora-targets needs the adapters' rank: add --lora, as in --lora 16.")
    if arguments.save:
        check_format(arguments.save)
    if isinstance(arguments.mesh, dict):
        _check_ranks(arguments.mesh, arguments.ranks)
    estimator = Estimator(arguments)
    job, capacity, remarks = estimator.given, estimator.cost.memory_bytes, []
    console, errors = Console(highlight=False, markup=False, emoji=False), Console(stderr=True)
    with errors.status("Planning"):
        if arguments.seq == "max":
            job, verdict = _with_longest_sequence(estimator)
            remarks.append(verdict)
        steps, refusals = _plan_stages(estimator, job)
    console.print(_heading(estimator, job, arguments))
    console.print(_comparison(steps, capacity))
    fitting = [step for step in steps.values() if _fit(step, capacity) != "no"]
    if fitting:
        # A tie goes to the higher stage, as in the ranking of meshes.
        chosen = min(reversed(fitting), key=lambda step: (_fit(step, capacity) == "tight", *_rank(step, fitting)))
        console.print(f"\nStage {chosen.setting.strategy.stage} is the best that fits.")
        if chosen.setting.layout.inner:
            speed = estimator.tokens(job) / chosen.simulation.seconds
            remarks.insert(0, f"All ranks together train on {speed:,.0f} tokens a second.")
    else:
        chosen = min(steps.values(), key=lambda step: step.simulation.peak_bytes)
        console.print(f"\nNothing fits as it is. Stage {chosen.setting.strategy.stage} comes closest.")
    if getattr(estimator.model.config, "quantization_config", None) and not any(quantized_weights(estimator.model)):
        remarks.append(UNQUANTIZED)
    if estimator.positions and job.seq > estimator.positions:  # Meta tensors have no index to be out of range.
        remarks.append(f"The config has only {estimator.positions:,} positions, so the model may refuse this length.")
    for remark in (*remarks, *refusals, *opaque_remarks(chosen.opaque), *chosen.notes):
        console.print(remark)
    peak = chosen.simulation.memory.at_peak(Tier.DEVICE)
    console.print(f"The peak is {', '.join(f'{size(peak[kind])} {kind}' for kind in ROWS if peak[kind])}.\n")
    console.print("\n".join(aligned(largest_table(chosen, rows=5))), soft_wrap=True)
    if arguments.save:
        Report(chosen).save(arguments.save)
        console.print(f"\nSaved the report of stage {chosen.setting.strategy.stage} as {arguments.save}.")
    lacks_room = _fit(chosen, capacity) in ("tight", "no")
    if estimator.ranks_meshes and arguments.ranks > 1:
        with errors.status("Trying meshes"):
            lines = rank_meshes(estimator, job, capacity, with_script=not lacks_room)  # Else the advice has the code.
        console.print("\n".join(["", *lines]), soft_wrap=True)
    if capacity and lacks_room:
        with errors.status("Trying options"):
            lines = advise(estimator, job, capacity, is_tight=bool(fitting))
        console.print("\n".join(["", *lines]), soft_wrap=True)  # A wrapped line couldn't be pasted.
    return 0


def _check_ranks(mesh: dict[str, int], ranks: int) -> None:
    """Says it in flags, and before the slow import of transformers. Options reports any other fault."""
    taken = math.prod(mesh.values())
    if not taken or taken == ranks or not mesh.keys() <= set(MESH_AXES):
        return
    remedy = f"pass --ranks {taken}"
    if not ranks % taken:
        filled = mesh | {SHARD: mesh.get(SHARD, 1) * ranks // taken}
        remedy += f", or {flag('mesh', [(axis, filled[axis]) for axis in MESH_AXES if axis in filled])}"
    given = flag("mesh", mesh.items())
    raise OptionError(f"{given} takes {counted(taken, 'rank')}, but --ranks is {ranks}: {remedy}.")


def _heading(estimator: Estimator, job: Job, arguments: argparse.Namespace) -> str:
    planner, capacity = estimator.planner(job), estimator.cost.memory_bytes
    total = sum(parameter.numel for parameter in planner.parameters)
    total += sum(found.format.shape.numel() - found.format.words for found in quantized_weights(estimator.model))
    trained = sum(parameter.numel for parameter in planner.parameters if parameter.trainable)
    lora = f" LoRA of rank {arguments.lora} trains {trained:,} of them." if arguments.lora else ""
    each = "each" if (mates := estimator.mates(job)) == 1 else f"each group of {mates}"
    return (
        f"{planner.name}, {total:,} parameters in {estimator.precision}, with {OPTIMIZER_NAMES[estimator.optimizer]}."
        f"{lora}\n{counted(arguments.ranks, 'rank')} of {estimator.cost.name}"
        f"{f' ({size(capacity)})' if capacity else ''}, {each} with {job.batch:,} x {job.seq:,} tokens"
        f"{', accumulating gradients' if job.accumulate else ''}.\nFigures are per rank; times are simulated.\n"
    )


def _with_longest_sequence(estimator: Estimator) -> tuple[Job, str]:
    job, capacity = estimator.given, estimator.cost.memory_bytes
    limit = capacity * COMFORTABLE_SHARE if capacity else estimator.options(job).memory_budget
    if limit is None:
        raise OptionError(f"--seq max needs a limit, and {estimator.cost.name} has none: add --memory-budget.")
    seq = longest_sequence(estimator, job, estimator.stages, limit)
    if seq is None:
        seq = min(SEQUENCE_MULTIPLE, job.seq)
        return job.but(seq=seq), f"Not even a sequence of {seq} tokens fits with room to spare."
    reason = ", which is the model's limit" if seq == estimator.positions else ""
    return job.but(seq=seq), f"The longest sequence that fits has {seq:,} tokens{reason}."


def _plan_stages(estimator: Estimator, job: Job) -> tuple[dict[str, Step], list[str]]:
    """A budget may rule out some stages and leave others."""
    estimator.planner(job)  # Its errors concern no stage.
    steps, refusals = {}, []
    for stage in estimator.stages:
        try:
            step = estimator.step(job.but(stage=stage))
        except OptionError as error:
            refusals.append(f"Stage {stage}: {error}")
        else:
            steps[f"auto: {step.setting.strategy.stage}" if stage == "auto" else str(stage)] = step
    if not steps:
        raise OptionError(refusals[-1])
    return steps, refusals


def _rank(step: Step, candidates: list[Step]) -> tuple[bool, int]:
    """Of the stages within 1% of the fastest, which the simulation can't tell apart, the smallest is the best."""
    fastest = min(other.simulation.seconds for other in candidates)
    is_slower = step.simulation.seconds > INDISTINGUISHABLE * fastest
    return is_slower, round(step.simulation.seconds * 1e9) if is_slower else step.simulation.peak_bytes


def _fit(step: Step, capacity: float | None) -> str:
    if capacity is None:
        return "-"
    share = step.simulation.peak_bytes / capacity
    return "yes" if share <= COMFORTABLE_SHARE else "tight" if share <= 1 else "no"


def _comparison(steps: dict[str, Step], capacity: float | None) -> Table:
    tiers = [t for t in Tier if t is Tier.DEVICE or any(step.simulation.peak_bytes_in(t) for step in steps.values())]
    headings = ("model state", "peak", *tiers[1:], "sent", "step", "exposed", "fits")
    table = Table("stage", *(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for stage, step in steps.items():
        simulation = step.simulation
        sizes = (simulation.state_bytes, *map(simulation.peak_bytes_in, tiers), simulation.wire_bytes)
        times = (simulation.seconds, simulation.exposed_seconds)
        table.add_row(stage, *map(size, sizes), *map(duration, times), _fit(step, capacity))
    return table
