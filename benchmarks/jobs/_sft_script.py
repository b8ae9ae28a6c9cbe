"""An ordinary TRL script with a DeepSpeed config. Its arguments are its settings, and a folder for its figures."""

import itertools
import json
import sys
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl

from benchmarks.harness.job import Case
from benchmarks.harness.measure import now, peak_memory
from benchmarks.harness.models import decoder

VOCABULARY, WARM_UP = 8192, 3
AUTOMATIC = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *args: object, **kwargs: object) -> None:
        times.append(now(case.device))


case, folder = Case(**json.loads(sys.argv[1])), Path(sys.argv[2])
model = decoder("qwen2", case.layers, case.width, 4 * case.width, VOCABULARY, tie_word_embeddings=False)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
rows = 2 + (torch.rand(256, case.tokens) ** 4 * (VOCABULARY - 2)).long()  # skewed, so there is something to learn
args = trl.SFTConfig(
    output_dir=str(folder),
    deepspeed=dict.fromkeys(AUTOMATIC, "auto")
    | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": case.stage, "reduce_bucket_size": "auto"}},
    use_cpu=case.device == "cpu",
    bf16=case.bf16,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    max_steps=case.steps,
    learning_rate=1e-3,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
data = datasets.Dataset.from_dict({"input_ids": rows.tolist()})
trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()])
times = [now(case.device)]
trainer.train()
steps = [end - start for start, end in itertools.pairwise(times)]
figures = {
    "deepspeed": sys.modules["deepspeed"].__version__,
    "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    "first_seconds": steps[0],
    "seconds": steps[WARM_UP:],
    "peak_bytes": peak_memory(case.device),
}
(folder / "figures.json").write_text(json.dumps(figures))
