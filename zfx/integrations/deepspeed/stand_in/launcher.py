"""`deepspeed.launcher.runner`, which the `deepspeed` command calls where DeepSpeed is installed."""

import sys

from zfx import cli

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"


def main(args: list[str] | None = None) -> None:
    sys.exit(cli.main(["run", "--as-deepspeed", *(sys.argv[1:] if args is None else args)]))
