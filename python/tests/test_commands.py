import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import mantissa

COMMAND = Path(sys.executable).with_name("mantissa")


def options(flags):
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]


def logged_losses(folder):
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def test_each_function_returns_what_the_program_prints(tiny, build):
    def printed(command, **flags):
        return json.loads(subprocess.check_output([build / "mantissa", command, "--json", *options(flags)]))

    run = mantissa.train(**tiny, precision="mxfp8")
    assert run["val_loss"] == printed("train", **tiny, precision="mxfp8")["val_loss"]
    model = {"model": run.folder / "model", "threads": 1}
    on_text = {**model, "data": tiny["data"]}
    assert mantissa.evaluate(**on_text) == printed("eval", **on_text)
    assert mantissa.probe(**on_text, precisions=["bf16", "nvfp4"]) == printed(
        "probe", **on_text, precisions="bf16,nvfp4"
    )
    assert mantissa.quantize(**model, format="int8", out="a") == printed("quantize", **model, format="int8", out="b")
    for prompt in ["--tokens", "[1, 2]", "", "é=\n"]:
        asked = {**model, "prompt": prompt, "tokens": 4}
        assert mantissa.generate(**asked)["ids"] == printed("generate", **asked)["ids"]


def test_the_callback_sees_every_step(tiny):
    steps = []
    run = mantissa.train(**tiny, on_step=steps.append)
    assert [step.step for step in steps] == [1, 2, 3, 4, 5, 6]
    np.testing.assert_array_equal(np.float32([step.loss for step in steps]), np.float32(logged_losses(run.folder)))


def test_a_verdict_is_a_result_with_a_report(tiny):
    steps = []
    flags = {"precisions": ["fp32", "nvfp4"], "seeds": 2, "within": 1e-9, "vary": {"lr": [1e-3, 3e-3]}}
    study = mantissa.compare(**tiny, **flags, on_step=steps.append)
    assert {(step.precision.split(",")[0], step.seed) for step in steps} == {
        (name, seed) for name in ("fp32", "nvfp4") for seed in (1, 2)
    }
    assert [result["settings"]["lr"] for result in study["results"]] == [1e-3, 1e-3, 3e-3, 3e-3]
    assert study["results"][1]["verdict"] is not None
    assert "&lt;svg" in study._repr_html_()


def test_jobs_give_the_same_losses(tiny):
    alone, forked = (mantissa.compare(**tiny, precisions="fp32,mxfp8", seeds=2, jobs=jobs) for jobs in (1, 2))
    assert [row["val_losses"] for row in forked["results"]] == [row["val_losses"] for row in alone["results"]]
    assert (forked.folder / "compare.json").exists()


def test_ctrl_c_saves_a_checkpoint_that_resumes_exactly(tiny):
    def interrupt(step):
        if step.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        mantissa.train(**tiny, out="run", on_step=interrupt)
    assert len(logged_losses("run")) in (3, 4)  # the next step may have begun
    assert mantissa.train(**tiny, out="run", resume=True)["val_loss"] == mantissa.train(**tiny)["val_loss"]


def test_ctrl_c_ends_work_without_a_callback(tiny):
    model = mantissa.train(**tiny).folder / "model"
    endless = [
        lambda: mantissa.train(**tiny | {"steps": 10**8}),
        lambda: mantissa.compare(**tiny | {"steps": 10**8}, precisions=["fp32", "bf16"]),
        lambda: mantissa.generate(model=model, tokens=10**9, ignore_end=True),
        lambda: mantissa.probe(model=model, data=tiny["data"], precisions="bf16", batches=10**8),
    ]
    for work in endless:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            work()


def test_a_python_quantiser_trains_as_the_format_it_imitates(tiny):
    def own_mxfp4(x, axis, rng):
        return mantissa.cast(x, "mxfp4") if axis == 1 else mantissa.cast(x.T, "mxfp4").T

    own = mantissa.Recipe("own", "fp32", weight={"quantizer": own_mxfp4})
    built_in = mantissa.Recipe("built-in", "fp32", weight={"format": "mxfp4"})
    study = mantissa.compare(**tiny, precisions=[built_in, own, "fp32"], seeds=1)
    losses = [result["val_losses"][0] for result in study["results"]]
    assert abs(losses[1] - losses[0]) < 1e-6 < 1e-5 < abs(losses[2] - losses[0])
    with pytest.raises(mantissa.Error, match="'own_mxfp4' is a Python function"):
        mantissa.train(config=study.folder / "own/seed-1/config.textproto")


def test_a_quantisers_noise_follows_the_seed_and_its_exception_comes_through(tiny):
    def noisy(x, axis, rng):
        return x + rng.normal(0, 0.01, x.shape)

    recipe = mantissa.Recipe("noisy", weight={"quantizer": noisy})
    assert len({mantissa.train(**tiny, precision=recipe)["val_loss"] for _ in range(2)}) == 1
    for quantizer, error in [(lambda *_: 1 / 0, ZeroDivisionError), (lambda x, *_: x[0], mantissa.Error)]:
        with pytest.raises(error):
            mantissa.train(**tiny, precision=mantissa.Recipe("bad", weight={"quantizer": quantizer}))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"stepz": 3}, "'stepz'; did you mean 'steps'"),
        ({"steps": [1, 2]}, "steps takes"),
        ({"steps": 1.5}, "steps"),
        ({"resume": "no"}, "resume takes True or False"),
        ({"precision": "fp9"}, "fp9"),
        ({"data": "absent\udcff.txt"}, "absent"),
        ({"out": "a\0b"}, "out holds a null"),
        ({"on_step": 3}, "on_step"),
        ({"on_step": lambda _: mantissa.train()}, "another command is running"),
    ],
)
def test_bad_flags_are_named(tiny, flags, named):
    with pytest.raises((TypeError, mantissa.Error), match=named):
        mantissa.train(**tiny | flags)


def test_a_recipe_is_checked_at_once_and_its_text_stays_text():
    with pytest.raises(mantissa.Error, match="wieght"):
        mantissa.Recipe("typo", wieght={"format": "mxfp4"})
    with pytest.raises(mantissa.Error, match="unknown format"):
        mantissa.Recipe("quoted", weight={"format": 'bf16" rounding: "stochastic'})
    assert "<b>" not in mantissa.Result({"<b>": [{"<b>": "<b>"}]})._repr_html_()


def test_own_runs_get_students_interval(tmp_path):
    # The gaps are 1%, 2% and 3%, whose standard error is 1/√3; Student's t for two degrees of freedom is 4.303.
    runs = {"fp32": [2, 1, 4], "<mine>": [2.02, 1.02, {"val_loss": 4.12, "losses": [5, 4], "step_ms": 3}]}
    study = mantissa.compare_runs(runs, within=5, out=tmp_path)
    assert study["results"][1]["gap_percent"] == pytest.approx(2)
    assert study["results"][1]["interval_percent"] == pytest.approx([2 - 2.484, 2 + 2.484], abs=1e-3)
    assert study["results"][1]["verdict"] == "within"
    assert "mine" in (page := (tmp_path / "report.html").read_text()) and "<mine>" not in page
    with pytest.warns(UserWarning, match="diverged"):
        assert mantissa.compare_runs({"a": [1, 1, 1], "b": [1, 1, np.nan]})["results"][1]["diverged"][0]["seed"] == 3
    for bad in [
        {"a": [1]},
        {"a": [1], "b": [1, 2]},
        {"a": [1], "b": [-1]},
        {"a": [1], "b": [{"loss": 1}]},
        {"a": {1: 2}, "b": {1: 3}},
    ]:
        with pytest.raises((TypeError, mantissa.Error)):
            mantissa.compare_runs(bad)


def test_needs_neither_pytorch_nor_mpi(tiny):
    program = "import sys, mantissa; mantissa.train(data='text.txt', steps=1); mantissa.cast([1.0], 'e4m3');"
    program += "assert 'torch' not in sys.modules and 'libmpi' not in open('/proc/self/maps').read()"
    subprocess.run([sys.executable, "-c", program], check=True)
    subprocess.run([COMMAND, "doctor"], check=True)
    failed = subprocess.run([COMMAND, "train", "--data", "absent"], capture_output=True, text=True)
    assert failed.returncode == 1 and "absent" in failed.stderr


def test_leaves_forks_and_signal_handlers_working(tiny):
    program = """import multiprocessing, os, signal, mantissa
seen = []
signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
def loss(_):
    return mantissa.train(data="text.txt", steps=1, threads=2)["val_loss"]
first = loss(0)
os.kill(os.getpid(), signal.SIGUSR1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(loss, [0]).get(60) == [first] and seen
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_command_runs_on_two_ranks(tiny):
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    assert json.loads(subprocess.check_output([*launcher, COMMAND, "train", "--json", *options(tiny)]))["ranks"] == 2


@pytest.mark.parametrize("imports", ["mantissa, torch", "torch, mantissa"])
def test_shares_a_process_with_pytorch(tiny, imports):
    program = f"""import {imports}
torch.set_num_threads(2)
x, layer = torch.randn(8, 16, 32, 32), torch.nn.Conv2d(16, 16, 3)  # a convolution takes PyTorch's oneDNN
before = layer(x)
mantissa.train(data="text.txt", steps=2, threads=1)
mantissa.cast(x, "mxfp4")
assert torch.equal(layer(x), before) and torch.get_num_threads() == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)
