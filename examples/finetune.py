"""Fine-tunes a language model on questions and answers with `Trainer`, computing no padding and no logits.

python examples/finetune.py                 # LoRA on every Linear
python examples/finetune.py --rank 0        # all the weights
python examples/finetune.py --no-fuse       # the stock model, which follows the same curve
python examples/finetune.py --steps 40 --resume
"""

from typing import Any

import peft
import torch
import transformers as hf
import typer

import fusedformer as ff

CAPITALS = {
    "Australia": "Canberra",
    "Brazil": "Brasilia",
    "Canada": "Ottawa",
    "Kenya": "Nairobi",
    "New Zealand": "Wellington",
    "the Czech Republic": "Prague",
    "the United Arab Emirates": "Abu Dhabi",
    "Vietnam": "Hanoi",
}


def example(tokenizer: Any, country: str, city: str) -> dict[str, list[int]]:
    """Only the answer has labels. The head is not run for the question's tokens."""
    question = tokenizer(f"Question: Where does the government of {country} sit?\nAnswer:").input_ids
    answer = tokenizer(f" Ahoy! Set sail for {city}.", add_special_tokens=False).input_ids + [tokenizer.eos_token_id]
    return {"input_ids": question + answer, "labels": [-100] * len(question) + answer}


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M",
    folder: str = "finetuned",
    rank: int = 16,
    steps: int = 20,
    fuse: bool = True,
    resume: bool = False,
) -> list[float]:
    """Train, print an answer to a new question, and return each step's loss."""
    hf.set_seed(0)
    on_gpu = torch.cuda.is_available()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"))
    if fuse:
        ff.fuse(model, drop_padding=True, fuse_loss=True)

    settings = {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 2e-3 if rank else 1e-4}
    settings |= {"bf16": on_gpu, "dataloader_pin_memory": on_gpu, "logging_steps": 1, "save_total_limit": 1}
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(folder, lr_scheduler_type="constant", report_to="none", **settings),
        data_collator=hf.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=[example(tokenizer, *pair) for pair in CAPITALS.items()],
    )
    trainer.train(resume_from_checkpoint=resume)

    prompt = tokenizer("Question: Where does the government of Peru sit?\nAnswer:", return_tensors="pt")
    answer = model.eval().generate(**prompt.to(model.device), max_new_tokens=12, do_sample=False, use_cache=True)
    print(tokenizer.decode(answer[0], skip_special_tokens=True))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    typer.run(main)
