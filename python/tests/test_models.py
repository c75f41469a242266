"""Whole models: `transformers`, DDP, the probe and the example."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import distributed, nn
from torch.nn import functional

import mantissa
from mantissa.torch import convert


def gpt2():
    torch.manual_seed(1)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def test_conv1d_agrees_with_transformers_in_fp32():
    exact, ids = gpt2().eval(), torch.randint(50, (3, 16))
    model = convert(copy.deepcopy(exact), "fp32")
    assert repr(model.lm_head).count("precision=fp32") == 1 and "forward" in vars(model.transformer.h[0].mlp.c_fc)
    for one in (exact, model):
        one(ids, labels=ids).loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in exact.parameters()])


def test_trainer_learns_and_saves_a_plain_model(tmp_path):
    model = convert(gpt2(), "mxfp4-mxfp6-plus", exclude="lm_head", steps=30)
    samples = [dict.fromkeys(["input_ids", "labels"], torch.arange(first, first + 16)) for first in range(16)]
    options = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2, "bf16": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=30, learning_rate=2e-2, report_to=[], **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    trainer.save_model()
    plain, ids = transformers.GPT2LMHeadModel.from_pretrained(tmp_path), samples[0]["labels"][None]
    assert plain(ids, labels=ids).loss < 1  # from ln 50, which is 3.9
    assert model.transformer.h[0].mlp.c_fc.forward.__self__.conversion.step == 31


def check_one_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(1)
    model, batches = convert(nn.Linear(64, 32), "mxfp8"), torch.randn(2, 32, 64)
    alone = copy.deepcopy(model)
    for batch in batches:
        (alone(batch).square().sum() / 2).backward()
    spread = nn.parallel.DistributedDataParallel(model)
    spread(batches[rank]).square().sum().backward()
    torch.testing.assert_close(model.weight.grad, alone.weight.grad)
    distributed.destroy_process_group()


def test_ddp_averages_the_ranks_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([sys.executable, __file__, tmp_path / "store"], check=True)


def test_the_probe_names_the_layer_that_rounding_ruins():
    torch.manual_seed(1)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)), nn.Dropout(0.1), nn.Linear(64, 10))
    with torch.no_grad():
        model[1].weight.mul_(8)
        model[1].bias[::32] = 300  # an outlier in each block of the next layer's input, which that layer ignores
        model[2].weight[:, ::32] = 0
    batches = [(torch.randn(128, 64), torch.randint(10, (128,))) for _ in range(2)]
    convert(model, "bf16")

    def loss(batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    exact, half, four_bits = mantissa.torch.probe(model, ["fp32", "fp16", "mxfp4"], batches, loss)["results"]
    assert exact["gradient_cosine"] == pytest.approx(1, abs=1e-9) and exact["keep"] == []
    assert half["gradient_cosine"] > 0.9999
    assert (four_bits["rank"], four_bits["keep"]) == (3, ["2"])
    assert repr(model).count("precision=bf16") == 4 and all(p.grad is None for p in model.parameters())


def test_the_probes_cosine_is_that_of_a_converted_model():
    exact, ids = gpt2().eval(), torch.randint(50, (4, 16))
    found = mantissa.torch.probe(exact, "mxfp8", [ids], lambda ids: exact(ids, labels=ids).loss, exclude="lm_head")
    flat = []
    for model in (exact, convert(copy.deepcopy(exact), "mxfp8", exclude="lm_head")):
        loss = model(ids, labels=ids).loss
        flat.append(torch.cat([one.flatten() for one in torch.autograd.grad(loss, list(model.parameters()))]).double())
    assert found["results"][0]["gradient_cosine"] == pytest.approx(torch.cosine_similarity(*flat, 0).item(), abs=1e-6)
    assert found["results"][0]["loss"] == loss.item()


def test_the_example_runs(tiny):
    example = Path(__file__).parents[1] / "examples/compare_formats.py"
    subprocess.run([sys.executable, example, tiny["data"], "--steps=2", "--seeds=2", "--out=study"], check=True)
    assert "nvfp4" in Path("study/report.html").read_text()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(check_one_rank, (sys.argv[1],), 2, start_method="fork")
