"""A patched model in the ways that people train and run one."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import Trainer, TrainingArguments

from eaves.transformers import patch, unpatch
from tiny_models import assert_alike, assert_same_step, batch, pair, step, tiny


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_gradient_accumulation(bf16, tmp_path):
    """The rows have different numbers of labels, so a mean of means would show."""
    rows = [{name: x[0] for name, x in batch(seed=seed).items()} for seed in range(8)]
    models, losses = pair("llama"), []
    before = [parameter.detach().clone() for parameter in models[0].parameters()]
    for model in models:
        options = dict(
            per_device_train_batch_size=1,
            gradient_accumulation_steps=4,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
        )
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, bf16=bf16, save_strategy="no", disable_tqdm=True, **options
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        losses.append([trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]])
    tolerance = 0.08 if bf16 else 1e-4
    assert losses[1] == pytest.approx(losses[0], rel=tolerance / 10)
    stock, patched = ([x - old for x, old in zip(model.parameters(), before, strict=True)] for model in models)
    assert_alike(patched, stock, tolerance)
    unpatch(models[1])
    assert models[1].train()(**batch()).logits is not None
    assert patch(models[1])["loss"] == 1
    assert models[1](**batch()).logits is None


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant, torch_place):
    models = [model.to(torch_place.device) for model in pair("qwen3")]
    models[1].gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert assert_same_step(*models).logits is None


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("head", [[], ["lm_head"]], ids=["layers", "head"])
def test_lora(later, head):
    stock = tiny("llama")
    patched = copy.deepcopy(stock)
    if later:
        patch(patched)
    models = []
    for model in (stock, patched):
        torch.manual_seed(2)
        targets = ["q_proj", "gate_proj", "up_proj", "down_proj", *head]
        models.append(
            get_peft_model(
                model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
            )
        )
    if not later:
        patch(models[1])
    assert (assert_same_step(*models).logits is None) == (not head)
    with torch.no_grad():
        assert_alike(*([model.merge_and_unload()(torch.tensor([[3, 4]])).logits] for model in models))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2"])
def test_generate(family, torch_place):
    prompt = batch(torch_place.device)["input_ids"]
    options = dict(max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True)
    stock, patched = (model.to(torch_place.device).eval().generate(prompt, **options) for model in pair(family))
    assert torch.equal(patched.sequences, stock.sequences)
    assert_alike(patched.logits, stock.logits)


@pytest.mark.parametrize(("family", "fullgraph"), [("gemma2", True), ("gpt2", False)])
def test_compile(family, fullgraph):
    """GPT-2's own code breaks the graph."""
    torch.compiler.reset()
    stock, patched = pair(family, use_cache=False)
    compiled = torch.compile(patched, fullgraph=fullgraph, backend="aot_eager")
    assert assert_same_step(stock, compiled).logits is None


def as_rank(rank, rendezvous):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    mesh = distributed.init_device_mesh("cpu", (2,))

    def by_layer(model, *more):
        for module in (*model.model.layers, *more, model):
            fully_shard(module, mesh=mesh)
        return model

    def flat(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    for wrap, later, fuses in [
        (torch.nn.parallel.DistributedDataParallel, False, True),
        (flat, False, True),
        (by_layer, False, True),
        (by_layer, True, True),
        (lambda model: by_layer(model, model.lm_head), False, False),
    ]:
        torch.manual_seed(0)
        stock = tiny("qwen3")
        patched = copy.deepcopy(stock)
        counts = patch(copy.deepcopy(stock) if later else patched)
        models = wrap(stock), wrap(patched)
        if later:
            assert patch(models[1]) == counts
        (expected, wanted), (found, gradients) = (step(model, **batch(seed=rank)) for model in models)
        assert (found.logits is None) == fuses
        assert_alike([found.loss], [expected.loss])
        assert_alike(
            *([x.to_local() if hasattr(x, "to_local") else x for x in xs] for xs in (gradients, wanted))
        )
    distributed.barrier()
    distributed.destroy_process_group()


def test_ddp_and_fsdp_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(as_rank, (f"file://{tmp_path}/rendezvous",), nprocs=2)
