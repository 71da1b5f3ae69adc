"""TFLite and ONNX files, against their runtimes called directly."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from command import bitflip
from onnx import TensorProto, helper, numpy_helper
from reference import addresses, logits_of, plain_loop, small_classifier

import bitflip as bf
from bitflip.backends.tflite import TFLiteBackend

onnxruntime.disable_telemetry_events()


def save_onnx(path, nodes, constants, input_type=TensorProto.FLOAT, batch="batch", **options):
    graph = helper.make_graph(
        [
            helper.make_node(op, inputs.split(), [output], **more)
            for op, inputs, output, more in nodes
        ],
        "test",
        [helper.make_tensor_value_info("x", input_type, [batch, 5])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, 3])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, path, **options)
    return path


def as_onnx(model, path, **options):
    nodes = [
        ("Reshape", "x shape", "flat", {}),
        ("Gemm", "flat 0.weight 0.bias", "hidden", {"transB": 1}),
        ("Clip", "hidden zero", "active", {}),
        ("Gemm", "active 2.weight 2.bias", "y", {"transB": 1}),
    ]
    structure = {"shape": np.array([-1, 5]), "zero": np.float32(0)}
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return save_onnx(path, nodes, weights | structure, **options)


@pytest.mark.parametrize(
    "options", [{}, {"batch": 7}, {"save_as_external_data": True, "size_threshold": 50}]
)
def test_onnx_flips_reach_the_output_as_they_do_in_torch(tmp_path, options):
    model, inputs, labels = small_classifier()
    path = as_onnx(model, tmp_path / "net.onnx", **options)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert len(files) == 1 + ("size_threshold" in options)
    task = bf.Classification(inputs, labels)
    flips = [(n, i, 31) for n, p in model.named_parameters() for i in range(p.numel())]
    run = bf.scan(path, task, flips=flips, method="exact")
    expected = plain_loop(model, inputs, labels, addresses(run.table))
    assert bf.scan(path, task, flips=flips).table["critical"] == run.table["critical"]
    np.testing.assert_array_equal(run.table["score"], expected["score"])
    assert expected["critical"].any()

    settings = {"formats": ["int4"], "rates": [0.05], "trials": 10}
    with ThreadPoolExecutor(2) as threads:
        in_onnx = bf.sweep(str(path), task, **settings, executor=threads)
    assert in_onnx.table.equals(bf.sweep(model, task, **settings).table)
    assert bf.sweep(path, task, rates=1, trials=1).table["flips"][0].as_py() == 57 * 32
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_a_quantized_onnx_file(tmp_path):
    codes = np.random.default_rng(0).integers(-127, 128, (5, 3)).astype(np.int8)
    constants = {
        "w": codes,
        "w_scale": np.float32(0.5),
        "x_scale": np.float32(0.25),
        "x_zero": np.int8(3),
    }
    nodes = [
        ("DequantizeLinear", "x x_scale x_zero", "real", {}),
        ("DequantizeLinear", "w w_scale", "weights", {}),
        ("MatMul", "real weights", "y", {}),
    ]
    path = save_onnx(tmp_path / "q.onnx", nodes, constants, TensorProto.INT8)
    steps = np.arange(-10, 10, dtype=np.int8).reshape(4, 5)
    reals = (steps.astype(np.float32) - 3) * 0.25
    codes[1, 1] ^= -128
    with bf.inject(path, [("w", 4, 7), ("w_scale", 0, 31)]) as model:
        np.testing.assert_array_equal(model(steps), reals @ (codes * -0.5))
        np.testing.assert_array_equal(model(reals + 0.1), model(steps))

    task = bf.Classification(reals, [0, 1, 2, 0])

    def exposed(**options):
        return (
            bf.sweep(path, task, rates=0, trials=1, **options)
            .summary.curves[0]
            .exposure.exposed_bits
        )

    assert (exposed(), exposed(tensors="w*", scales=True), exposed(scales=True)) == (120, 152, 192)
    with pytest.raises(bf.BitflipError, match=r"w is torch\.int8"):
        bf.sweep(path, task, formats="float16")


def test_a_runtime_that_dies_is_an_outcome_and_the_study_goes_on(tmp_path):
    model, inputs, labels = small_classifier()
    path, calls = as_onnx(model, tmp_path / "net.onnx"), []
    others = psutil.Process().children()

    def score(model):
        calls.append(None)
        if len(calls) == 3:
            (runtime,) = set(psutil.Process().children()) - set(others)
            runtime.kill()
        return int((model(inputs).argmax(1) == labels).sum()) / 60

    run = bf.sweep(path, score, counts=1, bits=0, trials=4)
    assert run.table["crashed"].to_pylist() == run.table["critical"].to_pylist() == [0, 1, 0, 0]
    (point,) = run.summary.curves[0].points
    assert (point.score, point.crashed, point.failed) == (0.9, 1, 1)


@pytest.fixture
def keywords(shared):
    folder = shared / "data" / "mlperf-tiny"
    with np.load(folder / "kws01.npz") as arrays:
        return folder, arrays["features"][:40], arrays["labels"][:40]


def run_litert(content, inputs):
    interpreter = Interpreter(model_content=bytes(content))
    interpreter.allocate_tensors()
    (port,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    outputs = []
    for one in inputs:
        interpreter.set_tensor(port["index"], one[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(result["index"])[0])
    return np.stack(outputs), result["quantization"]


def test_a_tflite_flip_is_one_in_the_files_own_bytes(keywords):
    folder, features, _ = keywords
    path = folder / "kws_ref_model.tflite"
    content = bytearray(path.read_bytes())
    reader = Interpreter(model_content=bytes(content))
    clean, _ = run_litert(content, features)
    details = {detail["name"]: detail for detail in reader.get_tensor_details()}
    weights = [w for w in TFLiteBackend(path).weights if not w.is_qparam]
    assert sum(w.size for w in weights) == 22_604
    for weight in weights:
        words = reader.get_tensor(details[weight.name]["index"])
        damaged, start = content.copy(), content.index(words.tobytes())
        bit = 7 if words.itemsize == 1 else 22
        for index in range(8):
            damaged[start + index * words.itemsize + bit // 8] ^= 1 << bit % 8
        expected, (scale, zero) = run_litert(damaged, features)
        assert (expected != clean).any(), weight.name
        with bf.inject(path, [(weight.name, index, bit) for index in range(8)]) as model:
            np.testing.assert_array_equal(model(features), (expected.astype("f4") - zero) * scale)


def test_float_inputs_are_quantized_and_bad_scales_are_survived(keywords):
    folder, features, labels = keywords
    path = folder / "kws_ref_model.tflite"
    reals = (features.astype(np.float32) - 83) * 0.5847029
    with bf.inject(path, []) as model:
        assert torch.equal(model(reals), model(features))
    run = bf.sweep(path, bf.Classification(features, labels), rates=[0.3, 0], trials=3, scales=True)
    assert run.table["crashed"].to_pylist() == [True] * 3 + [False] * 3
    assert run.table["score"][-1].as_py() == run.summary.curves[0].clean_score > 0.8
    assert "3 unscored, 3 of them crashed" in str(run)


def test_formats_apply_to_float_tensors_only(keywords):
    folder, features, labels = keywords
    path = folder / "kws_ref_model_float32.tflite"
    task = bf.Classification((features.astype(np.float32) - 83) * 0.5847029, labels)
    with pytest.raises(bf.BitflipError, match=r"Conv2D.* is torch\.int8"):
        bf.sweep(path, task, formats="float16")
    run = bf.sweep(
        TFLiteBackend(path, dequantize=True), task, formats=["float16", "binary"], rates=0, trials=1
    )
    halved, binary = (curve.clean_score for curve in run.summary.curves)
    assert halved > 0.8 > 0.5 > binary


def test_the_command_on_a_tflite_file(keywords, tmp_path):
    folder, features, labels = keywords
    np.savez(tmp_path / "good.npz", features=features, labels=labels)
    np.savez(tmp_path / "flat.npz", features=features[..., 0], labels=labels)
    path = folder / "kws_ref_model.tflite"
    done = bitflip("sweep", path, "--data", tmp_path / "good.npz", "--trials", 2, "--json")
    assert json.loads(done.out)["curves"][0]["format"] == "int8"
    done = bitflip("sweep", path, "--data", tmp_path / "flat.npz")
    assert (done.code, "takes the shape [inputs, 49, 10, 1]" in done.err) == (2, True)
    for length in (0, 6, 300, 20_000, len(path.read_bytes()) - 40):
        (tmp_path / "cut.tflite").write_bytes(path.read_bytes()[:length])
        done = bitflip("sweep", tmp_path / "cut.tflite", "--data", tmp_path / "good.npz")
        assert (done.code, "is truncated" in done.err) == (2, True), length


def test_a_damaged_onnx_file_and_a_missing_extra(tmp_path, monkeypatch):
    model, inputs, _ = small_classifier()
    task = bf.Classification(inputs, logits_of(model, inputs).argmax(1))
    path = as_onnx(
        model, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=50, location="w"
    )
    for file, length in ((tmp_path / "w", 100), (path, 100), (path, 0)):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(bf.BitflipError, match="is truncated"):
            bf.sweep(path, task)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(bf.BitflipError, match=r"pip install '\.\[onnx\]'"):
        bf.sweep(path, task)
