"""`fuse_loss` under `Trainer`, DDP and FSDP2."""

import copy
import gc

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fusedformer as ff
from fusedformer.huggingface.loss import FusedLoss
from support.huggingface import assert_same, build, fused_copy, text
from support.judge import DEVICE
from support.loss import chunks_on_pytorch

pytestmark = pytest.mark.filterwarnings("ignore")
in_chunks_on_pytorch = pytest.fixture(chunks_on_pytorch, autouse=True)


def batch(lengths):
    inputs = text(lengths=lengths)
    hidden = (inputs["attention_mask"] == 0) | (torch.arange(9, device=DEVICE) < 2)
    return inputs | {"labels": inputs["input_ids"].masked_fill(hidden, -100)}


def trainer_for(model, folder, **options):
    torch.manual_seed(1)
    samples = batch([9, 4, 6, 8, 5, 9, 7, 4] * 2)
    samples = [{name: x[row].cpu() for name, x in samples.items()} for row in range(16)]
    options |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2, "disable_tqdm": True}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "report_to": "none"}
    return hf.Trainer(model, hf.TrainingArguments(folder, **options), train_dataset=samples, eval_dataset=samples[:4])


def curve(trainer, **options):
    trainer.train(**options)
    return torch.tensor([[x["loss"], x["grad_norm"]] for x in trainer.state.log_history if "loss" in x])


@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("llama", True), ("bert", False)])
def test_trainer_follows_the_stock_curve_resumes_and_evaluates(family, lora, tmp_path):
    stock = build(family, **{"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0} if family == "bert" else {})
    if lora:
        stock = peft.get_peft_model(stock, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    fused, resumed = (fused_copy(stock, fuse_loss=True, drop_padding=True) for _ in range(2))
    trainers = [trainer_for(model, tmp_path / name) for name, model in {"a": stock, "b": fused, "c": resumed}.items()]
    expected = curve(trainers[0])
    with ff.record_paths() as paths:
        torch.testing.assert_close(curve(trainers[1]), expected, rtol=1e-3, atol=0)
    assert sum(path.op == "linear_cross_entropy" for path in paths) == 8
    again = curve(trainers[2], resume_from_checkpoint=str(tmp_path / "b" / "checkpoint-2"))
    torch.testing.assert_close(again, expected, rtol=1e-3, atol=0)
    wanted, found = (trainer.predict(trainer.eval_dataset) for trainer in trainers[:2])
    assert found.predictions.shape == wanted.predictions.shape
    assert found.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"], rel=1e-3)


def test_trainers_label_smoothing_gets_the_logits(tmp_path):
    stock = build("llama")
    models = fused_copy(stock, fuse_loss=True), stock
    curves = [curve(trainer_for(model, tmp_path, label_smoothing_factor=0.1)) for model in models]
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    gc.collect()  # freeing a DDP model after its group can hang gloo
    dist.destroy_process_group()


def sharded(model, head=False):
    mesh = init_device_mesh("cpu", (1,))
    for module in [*model.model.layers, *([model.lm_head] if head else [])]:
        fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


@pytest.mark.interpreter  # The group is on the CPU.
@pytest.mark.parametrize("how", ["ddp", "fsdp", "fsdp with a head of its own"])
def test_data_parallel_wrappers(how, one_rank):
    stock, inputs = build("llama", tie_word_embeddings="own" not in how).train(), batch([9, 5])
    model = ff.fuse(copy.deepcopy(stock), fuse_loss=True, drop_padding=True)
    wrapped = DistributedDataParallel(model) if how == "ddp" else sharded(model, head="own" in how)
    for _ in range(2):
        output = wrapped(**inputs)
        output.loss.backward()
        stock(**inputs).loss.backward()
    assert (output.logits is None) == ("own" not in how) == (not FusedLoss.why_stock(model))
    gradients = [p.grad if how == "ddp" else p.grad.full_tensor() for p in model.parameters()]
    assert_same(gradients, [p.grad for p in stock.parameters()])
