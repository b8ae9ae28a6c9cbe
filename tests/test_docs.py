"""The manual's code runs, and its reference is complete and current."""

import argparse
import contextlib
import dataclasses
import functools
import importlib
import io
import os
import re
import runpy
import shlex
from pathlib import Path

import hypothesis
import pytest
import torch
import torch.distributed as dist

import zfx
import zfx.pipeline
from tests.ranks import fresh_ranks
from zfx import cli
from zfx.ir.pass_spec import BUILT_IN
from zfx.options import Options

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
COMPILES = re.compile(r"zfx\.compile\(|\.initialize\(|\.Zero[A-Z]")


def blocks(page):
    """The language and text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def pair():
    """The examples set signal handlers, and the frameworks keep process-wide state."""
    with fresh_ranks(2) as group:
        yield group


@functools.cache
def job():
    """What an example may use without defining it. Its `model` is compiled, and has taken a step."""
    import lightning
    import transformers

    from tests.zfx.integrations.hf import jobs
    from tests.zfx.parallel.models import mixture

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(len(jobs.WORDS), 4)

        def training_step(self, batch):
            return self.embedding(batch["input_ids"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train_one_step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def train():
        train_one_step()
        raise KeyboardInterrupt

    # As under a launcher. The process group exists already, so nothing connects to the address.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    hypothesis.settings.register_profile("brief", max_examples=2, derandomize=True)
    hypothesis.settings.load_profile("brief")
    loader = torch.utils.data.DataLoader(jobs.token_rows(4), batch_size=2)
    batch = next(iter(loader))
    model = zfx.compile(jobs.make_model(), stage=3)
    optimizer = zfx.optim.AdamW(model.parameters())
    train_one_step()
    return {
        **{name: importlib.import_module(name) for name in ("os", "signal", "torch", "zfx")},
        **{name: getattr(transformers, name) for name in ("AutoConfig", "AutoModelForCausalLM")},
        "rank": dist.get_rank(),
        "make_model": jobs.make_model,
        "make_mixture": mixture(),
        "model": model,
        "model_folder": "pretrained",
        "nvme_folder": ".",
        "lightning_module": Module(),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer),
        "tokenizer": jobs.make_tokenizer(),
        "dataset": jobs.chats(2),
        "loader": loader,
        "batch": batch,
        "micro_batches": list(loader),
        "train": train,
        "train_one_step": train_one_step,
        "steps": 2,
        "save_every": 1,
    }


def run_examples(page, folder):
    """Runs a page's Python blocks in order. Gives what each printed, by its position among the page's blocks."""
    from accelerate.state import AcceleratorState

    os.chdir(folder)
    given, names, printed = job(), {}, {}
    given["make_model"]().save_pretrained(given["model_folder"], is_main_process=given["rank"] == 0)
    dist.barrier()
    for position, (language, code) in enumerate(blocks(page)):
        if language == "python":
            AcceleratorState._reset_state(reset_partial_state=True)
            names |= given | ({"model": given["make_model"]()} if COMPILES.search(code) else {})
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(code, f"{page}, block {position + 1}", "exec"), names)
                for test in re.findall(r"^def (test_\w+)", code, re.MULTILINE):
                    names[test]()
            printed[position] = output.getvalue()
    return printed


def without_numbering(listing):
    """Any change to an earlier pass renumbers the nodes."""
    return re.sub(r"_\d+\b", "", listing)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page] and "quickstart" not in page])
def test_the_examples_run_and_print_what_the_page_shows(pair, page, tmp_path):
    (tmp_path / "ds_config.json").write_text(dict(blocks("docs/guides/frameworks.md"))["json"])
    printed = pair.run(run_examples, page, tmp_path)[0]
    assert len(printed) == PAGES[page].count("```python")
    for position, (language, shown) in enumerate(blocks(page)):
        if language == "text" and position - 1 in printed:
            assert without_numbering(printed[position - 1]) == without_numbering(shown)


def test_the_quickstart_exports_a_model_that_counts(pair, tmp_path, monkeypatch):
    import transformers

    pair.run(run_examples, "docs/quickstart.md", tmp_path)
    monkeypatch.chdir(tmp_path)
    (export,) = (words for words in commands("docs/quickstart.md") if words[0] == "export")
    assert cli.main(export) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("counting-model")
    assert model.generate(torch.tensor([[10, 11]]), max_new_tokens=3).tolist() == [[10, 11, 12, 13, 14]]


def commands(page):
    """The arguments of each `zfx` command in a page's shell blocks."""
    scripts = [text for language, text in blocks(page) if language in ("sh", "console")]
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S* )*zfx (.*)", "".join(scripts), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def parser_of(command):
    parser = argparse.ArgumentParser(prog=f"zfx {command}", add_help=False, allow_abbrev=False)
    importlib.import_module(f"zfx.cli.{command.replace('-', '_')}").configure(parser)
    return parser


def test_the_commands_parse():
    found = [words for page in PAGES for words in commands(page)]
    assert {command for command, *_ in found} >= {"run", "plan", "export"}
    for command, *arguments in found:
        parser_of(command).parse_args(arguments)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_the_reference_lists_every_flag(command):
    section = PAGES["docs/reference/commands.md"].split(f"## zfx {command}\n")[1].split("\n## ")[0]
    flags = {flag for action in parser_of(command)._actions for flag in action.option_strings[:1]}
    listed = re.findall(r"`(--[\w-]+)", section)
    assert {flag.replace("_", "-") for flag in listed} == {flag.replace("_", "-") for flag in flags}


def test_the_reference_lists_every_option_and_pass():
    def missing(names, page):
        return set(names) - set(re.findall(r"^\| `(\w+)`", PAGES[page], re.MULTILINE))

    assert not missing((option.name for option in dataclasses.fields(Options)), "docs/reference/options.md")
    assert not missing(BUILT_IN, "docs/internals/passes.md")


def test_the_python_reference_is_current():
    page = runpy.run_path(ROOT / "docs/generate.py")["page"]()
    assert page == PAGES["docs/reference/python.md"], "Run `make docs`."
    assert [name for name in zfx.__all__ if f"### zfx.{name}" not in page] == []


def test_the_paths_that_are_named_exist():
    """MkDocs checks the links within docs/, and this checks the rest."""
    folders = "zfx|passes|runtime|csrc|tests|examples|benchmarks"
    paths = [path for text in PAGES.values() for path in re.findall(rf"`((?:{folders})/[\w/.]+\.\w+)`", text)]
    paths += re.findall(r"\]\((?!http)([^)#]+)", PAGES["README.md"])
    for source in (
        file for folder in ("zfx", "passes", "runtime", "examples") for file in ROOT.glob(f"{folder}/**/*.py")
    ):
        paths += re.findall(r"\bdocs/[\w/-]+\.md", source.read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
