"""`zfx as-deepspeed`: runs another launcher, under which `import deepspeed` gets zfx."""

import argparse
import os
import sys
from typing import NoReturn

from zfx import cli
from zfx.errors import OptionError
from zfx.integrations.deepspeed import stand_in

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "zfx as-deepspeed COMMAND [its arguments]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help="such as: accelerate launch train.py")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise OptionError("name the command to run, as in: zfx as-deepspeed torchrun --nproc-per-node 2 train.py")
    if words[0] == "deepspeed":
        main(words[1:])
    try:
        os.execvpe(words[0], words, os.environ | stand_in.environment(os.environ))
    except OSError as error:
        raise OptionError(
            f"can't run {words[0]}: {error.strerror}. For a script, use zfx run --as-deepspeed."
        ) from None


def main(args: list[str] | None = None) -> NoReturn:
    """The `deepspeed` command. The stand-in gives this module's names as `deepspeed.launcher.runner`'s."""
    sys.exit(cli.main(["run", "--as-deepspeed", *(sys.argv[1:] if args is None else args)]))
