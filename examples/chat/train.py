"""Chat fine-tuning with TRL's SFTTrainer, on zfx. From the repository's root:

zfx run --num_gpus=2 examples/chat/train.py --stage 2
"""

import argparse
import json
import resource
from pathlib import Path

import datasets
import torch
import transformers
import trl

import zfx

HERE = Path(__file__).parent


class ZeroSFTTrainer(zfx.hf.ZeroMixin, trl.SFTTrainer):
    pass


class PrintMemory(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if torch.cuda.is_available():
            now, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            memory = f"{now / 1e9:.2f} GB allocated, {peak / 1e9:.2f} GB at the peak"
        else:
            memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB resident at the peak"
        print(f"rank {args.process_index}, step {state.global_step}: {memory}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=HERE / "train.json", help='a list of {"messages": [...]}')
    parser.add_argument("--output", default="chat-model")
    parser.add_argument("--stage", type=int, default=2, choices=range(4))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--packing", action="store_true", help="join chats into sequences of up to --max-length tokens")
    parser.add_argument("--max-length", type=int, default=4096)
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint in --output")
    parser.add_argument("--local_rank", type=int, default=0, help="set by the launcher")
    options = parser.parse_args()

    zero_config = json.loads((HERE / "ds_config.json").read_text())
    zero_config["zero_optimization"]["stage"] = options.stage
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chats = json.loads(options.data.read_text())
    trainer = ZeroSFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16),
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(chats),
        callbacks=[PrintMemory()],
        args=trl.SFTConfig(
            output_dir=options.output,
            use_cpu=not torch.cuda.is_available(),
            bf16=True,
            gradient_checkpointing=True,
            max_length=options.max_length,
            packing=options.packing,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_steps=options.steps,
            learning_rate=1e-4,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=2,
            max_grad_norm=1.0,
            logging_steps=1,
            save_steps=10,
            save_total_limit=1,
            disable_tqdm=True,
            report_to=[],
        ),
        zero_config=zero_config,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()

    # Every rank generates, since at stage 3 each holds a part of the weights.
    question = chats[0]["messages"][:-1]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = trainer.model.eval().generate(**prompt.to(trainer.args.device), max_new_tokens=24, use_cache=True)
    if trainer.is_world_process_zero():
        answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"> {question[-1]['content']}\n{answer}")


if __name__ == "__main__":
    main()
