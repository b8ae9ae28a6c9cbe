"""The `zfx` command. Each subcommand is a module here with `configure(parser)` and `run(arguments) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from zfx.errors import ZfxError

COMMANDS = {
    "demo": "train a small model at each stage and compare memory and traffic",
    "run": "launch a training script on every local device",
    "as-deepspeed": "run torchrun or accelerate launch, with zfx standing in for DeepSpeed",
    "plan": "predict memory, traffic and step time before launching",
    "export": "turn a checkpoint into plain safetensors",
    "doctor": "show and self-test the devices, backends and kernels",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="zfx", description="A compiler for sharded data-parallel training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except ZfxError as error:
        print(f"zfx {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
