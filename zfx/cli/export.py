"""`zfx export`: a checkpoint's weights as plain safetensors, with no launcher or model code."""

import argparse

from zfx.checkpoint.errors import as_path
from zfx.checkpoint.export import export
from zfx.options import DTYPES, parse_bytes, readable_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder of them to take the latest")
    parser.add_argument("out", metavar="OUT", help="a folder for from_pretrained, or one .safetensors file")
    parser.add_argument("--dtype", choices=DTYPES, help="for floating-point tensors (default: as saved)")
    parser.add_argument("--max-shard-size", default="5GB", metavar="SIZE", help="of each file in OUT (default: 5GB)")
    parser.add_argument("--force", action="store_true", help="replace the weights that OUT has")


def run(arguments: argparse.Namespace) -> int:
    path, out = as_path(arguments.checkpoint), as_path(arguments.out)
    for file in export(path, out, DTYPES.get(arguments.dtype), parse_bytes(arguments.max_shard_size), arguments.force):
        print(f"{file}  {readable_size(file.stat().st_size)}")
    return 0
