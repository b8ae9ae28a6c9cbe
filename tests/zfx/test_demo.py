import itertools
import multiprocessing
import re
import shutil
import sys

import pytest
import tokenizers
import torch
import transformers

from zfx.cli import main
from zfx.cli.demo.job import Job, StageDone, train
from zfx.cli.demo.tasks import built_in_task, hugging_face_task, read_text
from zfx.cli.demo.transformer import ByteTransformer

WORDS = "the quick brown fox jumps over a lazy dog"
UNITS = {"bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    vocabulary = {word: index for index, word in enumerate(["<unk>", *WORDS.split()])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), max_position_embeddings=32, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def train_and_collect(job):
    events = []
    train(job, events.append)
    return [event for event in events if isinstance(event, StageDone)]


def plain_losses(task, steps, size):
    """The losses of one plain PyTorch process, in fp32, on the joined batches of all ranks."""
    model = task.build_model().float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=task.learning_rate)
    losses = []
    for batches in itertools.islice(zip(*map(task.batches, range(size)), strict=True), steps):
        loss = task.loss(model, torch.cat(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def summary_rows(output):
    """Each stage's first loss, last loss, model state, peak and traffic."""
    size = r"\s+([\d.]+) (bytes|kB|MB|GB)"
    rows = {}
    for stage, first, last, *sizes in re.findall(rf"(?m)^(\d) .*?([\d.]+) -> ([\d.]+){size * 3}", output):
        in_bytes = [float(number) * UNITS[unit] for number, unit in zip(sizes[::2], sizes[1::2], strict=True)]
        rows[int(stage)] = float(first), float(last), *in_bytes
    return rows


def test_the_demo_learns_at_each_stage_and_reports_what_zero_promises(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["demo", "--steps", "4"]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"(?m)^stage 3 .* (\d)/4", output) == ["2", "3", "4"]
    rows = summary_rows(output)
    assert list(rows) == [0, 1, 2, 3]

    task = built_in_task(read_text(None))
    expected = plain_losses(task, 4, 2)
    assert expected[-1] < expected[0] - 0.5
    parameters = sum(parameter.numel() for parameter in task.build_model().parameters())
    for stage, (first, last, state, peak, sent) in rows.items():
        assert (first, last) == pytest.approx((expected[0], expected[-1]), abs=0.03)
        assert state < peak
        # On two ranks a unit is half of the 16-bit weights.
        assert sent == pytest.approx((3 if stage == 3 else 2) * parameters, rel=0.15)
    states = [row[2] for row in rows.values()]
    assert states[0] > states[1] > states[2] > states[3]


def test_a_hugging_face_model_follows_plain_pytorch(ranks, model_folder):
    task = hugging_face_task(str(model_folder), f"{WORDS} " * 20)
    assert task.length == 32
    job = Job(task, stages=(1, 3), steps=8, ranks=2, precision="bf16", device="cpu")
    expected = plain_losses(task, job.steps, job.ranks)
    assert expected[-1] < expected[0] - 0.03
    for results in ranks(2).run(train_and_collect, job):
        assert [result.stage for result in results] == [1, 3]
        for result in results:
            assert result.losses == pytest.approx(expected, abs=0.01)


def test_the_built_in_model_cannot_see_ahead():
    torch.manual_seed(0)
    model = ByteTransformer(context=8, width=16, depth=2)
    tokens = torch.arange(8).repeat(2, 1)
    tokens[1, 5] = 99
    logits, changed = model(tokens)
    torch.testing.assert_close(logits[:5], changed[:5])
    assert not torch.allclose(logits[6:], changed[6:])


def failure(capsys, *arguments):
    assert main(["demo", *map(str, arguments)]) == 1
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b" \n", "is empty"), (b"\xff\xfe", "not UTF-8"), (b"too short", "has 9 tokens")],
)
def test_unusable_text_is_refused(capsys, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    message = failure(capsys, "--data", tmp_path / "text")
    assert cause in message
    assert "Give --data" in message


@pytest.mark.parametrize("removed", ["config.json", "tokenizer*", "*.safetensors"])
def test_an_incomplete_model_folder_is_refused(capsys, tmp_path, model_folder, removed):
    folder = shutil.copytree(model_folder, tmp_path / "model", ignore=shutil.ignore_patterns(removed))
    (tmp_path / "text").write_text(f"{WORDS} " * 20)
    before = set(multiprocessing.active_children())
    message = failure(capsys, "--model", folder, "--data", tmp_path / "text", "--ranks", 1)
    assert f"can't load the model '{folder}'" in message
    assert set(multiprocessing.active_children()) <= before


def test_a_missing_model_folder_is_refused(capsys, tmp_path):
    assert "there is no such folder" in failure(capsys, "--model", tmp_path / "absent")


def test_a_model_of_another_kind_is_refused(capsys, tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    assert "a vit model doesn't predict the next token" in failure(capsys, "--model", tmp_path)


def test_a_model_needs_transformers(capsys, monkeypatch, model_folder):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "`hf` extra" in failure(capsys, "--model", model_folder)


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--ranks", "-1"], ["--stages", "4"], ["--precision", "int8"]])
def test_a_bad_flag_is_named(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *arguments])
    assert f"argument {arguments[0]}" in capsys.readouterr().err
