"""Tiny fine-tuning jobs, which run on DDP without a `zero_config` and on zfx with one."""

import gc
import os

import datasets
import peft
import safetensors.torch
import tokenizers
import torch
import transformers
import trl

import zfx

WORDS = ["<pad>", "<end>", "user", "assistant", *(f"w{number}" for number in range(28))]
TEMPLATE = "{% for turn in messages %}{{ turn['role'] }} {{ turn['content'] }} <end> {% endfor %}"

transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()


class ZeroTrainer(zfx.hf.ZeroMixin, transformers.Trainer):
    pass


class ZeroSFTTrainer(zfx.hf.ZeroMixin, trl.SFTTrainer):
    pass


gc.freeze()  # A Trainer collects garbage for each job, which would walk all that was imported.


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1500} | more, "gradient_clipping": "auto"}


def make_model(dtype=torch.float32, **changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"vocab_size": len(WORDS), "num_key_value_heads": 1, "initializer_range": 0.2}
    config = transformers.Qwen2Config(tie_word_embeddings=True, **shape | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def token_rows(count, seed=0):
    """Rows of one length that differ in how many tokens count, so that a wrong weighting of micro-batches shows."""
    tokens = torch.randint(4, len(WORDS), (count, 8), generator=torch.Generator().manual_seed(seed))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < number % 5, -100)}
        for number, row in enumerate(tokens)
    ]


def chats(count):
    generator = torch.Generator().manual_seed(0)

    def turn(role):
        length = int(torch.randint(1, 9, (), generator=generator))
        words = torch.randint(4, len(WORDS), (length,), generator=generator)
        return {"role": role, "content": " ".join(WORDS[word] for word in words)}

    return datasets.Dataset.from_list([{"messages": [turn("user"), turn("assistant")]} for _ in range(count)])


def arguments(folder, **changes):
    """With 20 rows on 2 ranks, an epoch has 5 micro-batches: two full windows and a short one."""
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-5,  # Attention's key bias has no gradient but for rounding, which Adam would blow up.
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | changes


def make_trainer(folder, zero_config, model=None, keywords=None, **changes):
    keywords = {"train_dataset": token_rows(20), "eval_dataset": token_rows(6, seed=1)} | (keywords or {})
    if "model_init" not in keywords:
        keywords["model"] = model or make_model()
    keywords["args"] = transformers.TrainingArguments(**arguments(folder, **changes))
    return ZeroTrainer(**keywords, zero_config=zero_config) if zero_config else transformers.Trainer(**keywords)


def make_sft_trainer(folder, zero_config, lora=False, dtype=torch.float32, **changes):
    model = make_model(dtype)
    keywords = {
        "args": trl.SFTConfig(**arguments(folder, **{"gradient_checkpointing": True} | changes)),
        "train_dataset": chats(20),
        "eval_dataset": chats(4),
        "processing_class": make_tokenizer(),
        "peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]) if lora else None,
    }
    return (
        ZeroSFTTrainer(model, **keywords, zero_config=zero_config) if zero_config else trl.SFTTrainer(model, **keywords)
    )


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def make_qlora_trainer(folder, zero_config, quantization=NF4, lora=None, **changes):
    config = transformers.BitsAndBytesConfig(**quantization)
    path = pretrained(folder, hidden_size=32, intermediate_size=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    model = peft.prepare_model_for_kbit_training(model)
    adapter = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **lora or {})
    data = {"train_dataset": chats(20), "eval_dataset": chats(4), "processing_class": make_tokenizer()}
    args = trl.SFTConfig(**arguments(folder, gradient_checkpointing=True, **changes))
    trainer = on_zfx(trl.SFTTrainer, zero_config, model, args, **data, peft_config=adapter)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:  # TRL rounds them to bf16, and DDP keeps no fp32 masters.
            parameter.data = parameter.data.float()
    return trainer


def prompts(count):
    def turn(row, number):
        return row["messages"][number]["content"]

    rows = [{"prompt": f"{turn(row, 0)} ", "chosen": turn(row, 1), "rejected": turn(row, 0)} for row in chats(count)]
    return datasets.Dataset.from_list(rows)


def low_words(completion_ids, **_):
    return [sum(token < 16 for token in tokens) / len(tokens) for tokens in completion_ids]


def on_zfx(trainer_class, zero_config, *args, **keywords):
    if zero_config is None:
        return trainer_class(*args, **keywords)
    return type("Zero", (zfx.hf.ZeroMixin, trainer_class), {})(*args, **keywords, zero_config=zero_config)


def make_dpo_trainer(folder, zero_config, **changes):
    model, reference = make_model(), make_model(initializer_range=0.1).eval()
    args = trl.DPOConfig(**arguments(folder, gradient_checkpointing=False, **changes))
    data = {"train_dataset": prompts(20), "eval_dataset": prompts(4), "processing_class": make_tokenizer()}
    return on_zfx(trl.DPOTrainer, zero_config, model, reference, args, **data)


def pretrained(folder, **changes):
    """A folder of this rank's own for `from_pretrained`."""
    folder = folder / f"pretrained-{os.environ['RANK']}"
    folder.mkdir(exist_ok=True, parents=True)
    model = make_model(**changes)
    model.config.architectures = [type(model).__name__]
    model.config.to_json_file(folder / "config.json")
    safetensors.torch.save_model(model, folder / "model.safetensors")
    return str(folder)


def make_grpo_trainer(folder, zero_config, **changes):
    sampling = {"beta": 0.1, "num_generations": 2, "max_completion_length": 4, "max_steps": 6}
    path, rewards = pretrained(folder), [low_words, make_reward_model()]
    args = trl.GRPOConfig(**arguments(folder, **sampling | changes))
    data = {"train_dataset": prompts(20).select_columns("prompt"), "processing_class": make_tokenizer()}
    data["reward_processing_classes"] = [None, make_tokenizer()]
    return on_zfx(trl.GRPOTrainer, zero_config, path, rewards, args, **data)


def make_distillation_trainer(folder, zero_config, **changes):
    student, teacher = make_model(), make_model(initializer_range=0.1).eval()
    args = trl.DistillationConfig(**arguments(folder, max_completion_length=4, **changes))
    data = {"train_dataset": prompts(20).select_columns("prompt"), "processing_class": make_tokenizer()}
    return on_zfx(trl.DistillationTrainer, zero_config, student, teacher, args, **data)


def make_reward_model():
    config = make_model(num_labels=1, pad_token_id=0, name_or_path="tiny/scorer").config
    return transformers.Qwen2ForSequenceClassification(config).eval()


def logs(trainer, names=("loss", "grad_norm", "learning_rate", "eval_loss")):
    return {name: [entry[name] for entry in trainer.state.log_history if name in entry] for name in names}


def weights(trainer):
    compiled = isinstance(trainer, zfx.hf.ZeroMixin) or trainer.is_deepspeed_enabled
    return zfx.full_state_dict(trainer.model) if compiled else dict(trainer.model.state_dict())
