import copy
import math
import pickle
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import mantissa
from mantissa.torch import convert


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 40))


def gradients(model, x, call=None):
    x = x.clone().requires_grad_()
    (call or model)(x).float().square().sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.filterwarnings("ignore:.*(pulls weights|inside attention|master weights)")
@pytest.mark.parametrize("preset", mantissa.presets())
def test_has_the_bits_of_the_engines_layer(build, tmp_path, preset):
    subprocess.run([build / "tests/record_linear", preset, tmp_path], check=True)
    layer = convert(nn.ModuleDict({"layer": nn.Linear(80, 48)}), preset, seed=1)["layer"]
    idle = torch.optim.SGD(layer.parameters(), lr=0)
    for step in (1, 2, 3):
        recorded = load_file(tmp_path / f"{step}.safetensors")
        layer.load_state_dict({"weight": recorded["weight"], "bias": recorded["bias"]})
        x = recorded["x"].requires_grad_()
        y = layer(x)
        idle.zero_grad()
        y.backward(recorded["dy"])
        for name, tensor in {"y": y, "dx": x.grad, "dweight": layer.weight.grad, "dbias": layer.bias.grad}.items():
            assert torch.equal(tensor, recorded[name]), f"{name} in step {step}"
        idle.step()


def test_rounds_each_gemm_along_its_summed_axis():
    def product(a, b):
        return (mantissa.cast(a, "mxfp4").double() @ mantissa.cast(b, "mxfp4").double().t()).float()

    operands = {name: {"format": "mxfp4"} for name in ("input", "weight", "gradient")}
    layer = convert(nn.Linear(64, 96, bias=False), mantissa.Recipe("all", "fp32", **operands))
    x, dy, w = torch.randn(128, 64, requires_grad=True), torch.randn(128, 96), layer.weight
    y = layer(x)
    y.backward(dy)
    torch.testing.assert_close([y, x.grad, w.grad], [product(x, w), product(dy, w.t()), product(dy.t(), x.t())])


def test_delayed_scales_come_from_earlier_steps():
    layer = convert(nn.Linear(32, 1, bias=False), "fp8-delayed")
    nn.init.ones_(layer.weight)
    idle = torch.optim.SGD(layer.parameters(), lr=0)
    sums = []
    for value in (1.0, 4.0, 4.0):
        sums.append(layer(torch.full((1, 32), value)))
        sums[-1].backward()
        idle.step()
    assert [one.item() for one in sums] == [32, 32, 128]  # the second is clipped at the first's amax


@pytest.mark.parametrize("in_closure", [False, True])
def test_the_pull_moves_weights_toward_their_grid_but_not_an_embeddings(in_closure):
    recipe = mantissa.Recipe(
        "pulled", "fp32", weight={"format": "mxfp4"}, pull={"strength": 5, "start": 0.5, "power": 1}
    )
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32), nn.Linear(32, 8))
    model[2].weight = model[0].weight
    convert(model, recipe, steps=4, first_step=3)
    weight, table = model[1].weight.detach().clone(), model[0].weight.detach().clone()
    backward = (0 * model(torch.arange(8)).sum()).backward
    torch.optim.SGD(model.parameters(), lr=0.1).step(backward if in_closure else backward())
    torch.testing.assert_close(model[1].weight, weight + 5 * 0.1 * 0.5 * (mantissa.cast(weight, "mxfp4") - weight))
    assert torch.equal(model[0].weight, table)
    with pytest.warns(UserWarning, match="steps="):
        convert(model, recipe)


def test_saves_activations_packed():
    layer, saved = convert(nn.Linear(256, 8), "mxfp8"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(torch.randn(512, 256))
    packed_bytes = sum(tensor.nbytes for tensor in saved if tensor.data_ptr() != layer.weight.data_ptr())
    assert 0 <= packed_bytes - 512 * 256 * 33 // 32 < 64


def test_keeps_the_state_dict_and_survives_copies():
    model, x = mlp(), torch.randn(5, 7, 64)
    keys, exact = list(model.state_dict()), model(x)
    assert convert(model, "nvfp4") is model and list(model.state_dict()) == keys and "precision=nvfp4" in repr(model)
    rounded, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert not torch.equal(rounded, exact)
    nn.init.zeros_(model[0].weight)
    assert same([other(x) for other in copies], [rounded, rounded]) and not torch.equal(model(x), rounded)


def test_excluded_layers_stay_pytorchs():
    model, x = nn.Sequential(mlp(), nn.Linear(40, 8)), torch.randn(3, 64)
    exact = model[0](x)
    convert(convert(model, "mxfp8"), "nvfp4", exclude="0")
    assert torch.equal(model[0](x), exact) and "nvfp4" in repr(model[1])
    wrapped = convert(nn.ModuleDict({"base": nn.ModuleDict({"body": mlp(), "head": mlp()})}), "bf16", ["head"])
    assert [repr(part).count("bf16") for part in wrapped["base"].values()] == [2, 0]


def test_checkpointing_takes_an_input_that_is_copied_only_when_recomputed():
    layer, memory = convert(nn.Linear(8, 8), "fp32"), torch.ones(4096)
    to_page_end = -memory.data_ptr() % 4096 // 4 + 1024
    places = iter([to_page_end, to_page_end - 32])
    checkpoint(lambda: layer(memory[next(places) :][:32].view(2, 2, 8)), use_reentrant=False).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((8, 8), 4.0))


def test_only_a_models_own_optimiser_ends_its_step_and_a_skip_does_not():
    layers = [convert(nn.Linear(4, 4), "bf16") for _ in range(2)]
    optimizer, scaler = torch.optim.AdamW(layers[0].parameters(), fused=True), torch.amp.GradScaler("cpu")
    for factor in (1, math.inf):
        scaler.scale(layers[1](layers[0](torch.ones(4))).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert [layer.forward.__self__.conversion.step for layer in layers] == [2, 1]


@pytest.mark.parametrize("preset", ["nvfp4", "quartet2", "fp8-delayed"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(preset, reentrant):
    model, x = convert(mlp(), preset), torch.randn(48, 64)
    other = copy.deepcopy(model)
    for _ in range(2):
        assert same(gradients(model, x), gradients(other, x, lambda x: checkpoint(other, x, use_reentrant=reentrant)))


def test_autocast_sets_only_the_results_dtype():
    layer, x = convert(nn.Linear(64, 32), "mxfp8"), torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16 and torch.equal(y.float(), layer(x))
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_a_grad_scaler_sees_an_overflow_that_rounding_clips():
    layer, x = convert(nn.Linear(32, 32, bias=False), "fp8-delayed"), torch.randn(4, 32)
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=2.0), torch.optim.SGD(layer.parameters(), lr=0.1)
    scales = []
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(layer(x).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2, 1, 1] and layer.weight.isfinite().all()


@pytest.mark.parametrize("preset", ["nvfp4", "mxfp4", "fp8-delayed", "qat-int4"])
def test_a_nan_reaches_the_result(preset):
    x = torch.randn(4, 32)
    x[1, 5] = math.nan
    assert convert(nn.Linear(32, 8), preset)(x)[1].isnan().all()


def test_odd_inputs_agree_with_pytorch():
    exact = nn.Linear(33, 7)
    layer = convert(copy.deepcopy(exact), "fp32")
    for x in [torch.randn(33), torch.randn(33, 5).t(), torch.randn(1, 33).expand(4, 33), torch.randn(2, 0, 33)]:
        torch.testing.assert_close(gradients(layer, x), gradients(exact, x))
    for model in (layer, exact):
        model.weight.requires_grad_(False).grad = None
    torch.testing.assert_close(gradients(layer, x := torch.randn(2, 33)), gradients(exact, x))
    with torch.inference_mode():
        torch.testing.assert_close(layer.bfloat16()(x.bfloat16()), exact.bfloat16()(x.bfloat16()))


def test_an_overwritten_input_is_noticed():
    layer, x = convert(nn.Linear(5, 3), "fp32"), torch.randn(1, 5)
    y = layer(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_unreachable_layers_are_listed():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), 1)
    with pytest.warns(UserWarning, match=r"layers.0.self_attn \(MultiheadAttention.*layers.0.self_attn.out_proj"):
        convert(encoder, "mxfp4")
    x, padding = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    trained = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(encoder.eval()(x, src_key_padding_mask=padding), trained, atol=2e-2, rtol=0)

    model = convert(nn.ModuleDict({"called": nn.Linear(4, 4), "bypassed": nn.Linear(4, 4)}), "bf16")
    (model["called"](torch.ones(4)) @ model["bypassed"].weight).sum().backward()
    with pytest.warns(UserWarning, match=r"\['bypassed'\] directly"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda: convert(mlp(), "fp9"), "fp9"),
        (lambda: convert(mlp(), None), "precision"),
        (lambda: convert("model", "bf16"), "model must be"),
        (lambda: convert(mlp(), "bf16", exclude=["head"]), "'head' matches no"),
        (lambda: convert(mlp(), "bf16", exclude=[mlp()]), "exclude"),
        (lambda: convert(mlp(), "bf16", steps=0), "steps"),
        (lambda: convert(mlp(), "bf16")(torch.ones(3, 63)), r"64 inputs.*\(3, 63\)"),
        (lambda: convert(mlp(), "bf16")(torch.ones(64)).sum().backward(create_graph=True), "second derivative"),
        (lambda: convert(mlp(), "bf16")(torch.tensor(1.0)), "64 inputs"),
        (lambda: convert(mlp(), "bf16")(torch.ones(64).long()), "int64"),
        (lambda: convert(mlp().double(), "bf16")(torch.ones(64)), "float64"),
        (lambda: convert(mlp(), "bf16")(torch.ones(64, device="meta")), "meta"),
        (lambda: convert(mlp(), "bf16")(torch.ones(2, 64).to_sparse()), "sparse"),
    ],
)
def test_bad_input_is_named(action, named):
    with pytest.raises((TypeError, mantissa.Error), match=named):
        action()


def test_a_weight_that_changed_its_shape_is_refused():
    layer = convert(nn.Linear(4, 4, bias=False), "bf16")
    layer.weight = nn.Parameter(torch.ones(8, 4))
    with pytest.raises(mantissa.Error, match="convert it again"):
        layer(torch.ones(4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_gpu_agrees_with_the_cpu_on_a_side_stream():
    model, x = convert(mlp(), "mxfp8"), torch.randn(128, 64)
    on_gpu = copy.deepcopy(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [gradient.cpu() for gradient in gradients(on_gpu.cuda(), x.cuda())]
        assert torch.equal(mantissa.cast(x.cuda(), "nvfp4").cpu(), mantissa.cast(x, "nvfp4"))
    for ours, expected in zip(found, gradients(model, x), strict=True):
        assert (ours - expected).norm() < 0.02 * expected.norm()
