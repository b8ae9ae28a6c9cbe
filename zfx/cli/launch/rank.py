"""Runs the user's script as one rank, and leaves its error in the launcher's folder instead of printing it.

Started by path, with only the standard library, so that the script can still set variables before torch loads.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import runpy
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

SETTINGS_FILE = "settings.json"
STOPPING_FILE = "stopping"
SAVING_FILE = "saving"
PID_SUFFIX = ".pid"
ERROR_SUFFIX = ".error"

_SECONDS_TO_EXIT = 15
_PR_SET_PDEATHSIG = 1


def main(folder: Path, script: str, arguments: list[str]) -> None:
    settings = json.loads((folder / SETTINGS_FILE).read_text())
    local_rank, pid = int(os.environ["LOCAL_RANK"]), os.getpid()
    _die_with(settings["launcher"])
    _announce(folder / f"{local_rank}{PID_SUFFIX}")
    os.environ[settings["saving_variable"]] = str(folder / SAVING_FILE)
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"][local_rank])
    sys.argv = [script, *([f"--local_rank={local_rank}"] if settings["pass_local_rank"] else []), *arguments]
    error_file, rank = folder / f"{local_rank}{ERROR_SUFFIX}", int(os.environ["RANK"])
    try:
        _run(script, settings["module"])
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        if (folder / STOPPING_FILE).exists():
            if not isinstance(error, KeyboardInterrupt | SystemExit):
                _report(error, error_file, rank)
            return  # On a failure torchrun would cut short the other ranks' own handling of the signal.
        status = _report(error, error_file, rank)
        for thread in threading.enumerate():
            if thread.name == "zfx-save":
                thread.join()
        # A stuck thread or collective must not keep a failed rank, and so the job, alive.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_EXIT)
        sys.exit(status)


def _report(error: BaseException, file: Path, rank: int) -> int:
    """Gives the exit status."""
    text, status = _describe(error)
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    facts = {"rank": rank, "text": text, "status": status, "in_save": "zfx.checkpoint.saving" in modules}
    try:
        _write_whole(file, json.dumps({"time": time.time(), **facts}))
    except OSError:
        print(text, file=sys.stderr)
    return status


def _run(script: str, is_module: bool) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(script).resolve().parent)
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def _describe(error: BaseException) -> tuple[str, int]:
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return f"The script exited with status {error.code}.", error.code % 256 or 1
        return str(error.code), 1
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip(), 1


def _die_with(launcher: int) -> None:
    """Ranks run in call_scopes of their own, so they would otherwise outlive a killed launcher."""
    with contextlib.suppress(AttributeError):  # Only Linux has prctl.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != launcher:
        sys.exit(1)


def _announce(path: Path) -> None:
    """The lock lasts as long as the process, so the launcher never signals a number that was reused."""
    lock = os.open(path.with_suffix(".new"), os.O_RDWR | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)
    _write_whole(path, str(os.getpid()))


def _write_whole(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
