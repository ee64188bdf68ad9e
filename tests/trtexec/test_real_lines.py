"""Commands of the kinds that READMEs and scripts hold, through `init` and then a real build."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from support import graphs
from trtbuild import load_recipe
from trtbuild.engine.gpu import find_gpu


def convolution(name="input", shape="batch,3,32,32", node="stem"):
    text = f"""(float[{shape}] "{name}") => (float[?,16,?,?] output) {{
        ["{node}"] features = Conv<strides=[16,16], pads=[1,1,1,1]>("{name}", w)
        output = Relu(features)
    }}"""
    return graphs.model(text, w=graphs.normal(16, 3, 3, 3, scale=0.2))


def encoder():
    text = """(int64[b,s] input_ids, int64[b,s] attention_mask) => (float[b,s,8] hidden) {
        embedded = Gather(table, input_ids)
        mask = Cast<to=1>(attention_mask)
        column = Unsqueeze(mask, last)
        hidden = Mul(embedded, column)
    }"""
    return graphs.model(text, table=graphs.normal(9, 8), last=[2])


def keras_classifier():
    text = """(float[unk__1,224,224,3] "input_1:0") => (float[?,1,1,3] y) {
        y = ReduceMax("input_1:0", axes)
    }"""
    return graphs.model(text, axes=[1, 2])


def transformer():
    text = """(float[2,16] x) => (float[2,16] y) {
        ["/norm/Pow"] square = Pow(x, two)
        ["/norm/ReduceMean"] mean = ReduceMean(square, last)
        ["/norm/Div"] normal = Div(x, mean)
        ["/head/MatMul"] logits = MatMul(normal, w)
        ["/head/Softmax"] y = Softmax(logits)
    }"""
    return graphs.model(text, two=np.float32(2), last=[1], w=graphs.normal(16, 16, scale=0.2))


def quantized():
    text = """(float[2,16] x) => (float[2,16] y) {
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(stored, scale, zero)
        y = MatMul(d, w)
    }"""
    stored = graphs.normal(16, 16, scale=20, dtype=np.int8)
    return graphs.model(text, scale=np.float32(0.03), zero=np.int8(0), stored=stored)


def decoder():
    text = """(float[?,1] tokens, float step,
        float[?,8,?,64] "past.key", float[?,8,?,64] "past.value") => (float[?,8,?,64] present) {
        moved = Add(tokens, step)
        column = Reshape(moved, shape)
        new = Mul(column, w)
        both = Add("past.key", "past.value")
        present = Concat<axis=2>(both, new)
    }"""
    return graphs.model(text, shape=[-1, 1, 1, 1], w=graphs.normal(1, 8, 1, 64))


@pytest.fixture
def migrate(project):
    def run(line, model=None, file="model.onnx", *more):
        if model:
            onnx.save(model, file)
        run.warnings = project.run("init", "--trtexec", line, "-o", "new.yaml", *more).stderr
        run.text = Path("new.yaml").read_text(encoding="utf-8")
        return load_recipe("new.yaml")

    return run


def build(project, name):
    manifest = project.result("build", "new.yaml")
    assert Path(f"build/{name}.plan").stat().st_size == manifest["files"]["plan"]["bytes"] > 0
    return manifest


def spans(recipe):
    return [{name: str(span) for name, span in profile.items()} for profile in recipe.profiles]


def test_plain_fp16(project, migrate):
    line = "trtexec --onnx=model.onnx --saveEngine=model.plan --fp16"
    migrate(line, convolution(shape="1,3,32,32"))
    assert "TensorRT 11 removed --fp16" in migrate.warnings
    assert build(project, "model")["precision"]["compute_share"]["fp16"] > 0.9


def test_jetson_path_and_flags_of_8(project, migrate):
    line = (
        "/usr/src/tensorrt/bin/trtexec --onnx=detector.onnx --saveEngine=detector.engine "
        "--explicitBatch --workspace=2048 --fp16 --buildOnly"
    )
    assert migrate(line, convolution(), "detector.onnx").builder.workspace == 2 << 30
    assert "Left out --explicitBatch" in migrate.text and "Left out --buildOnly" in migrate.text
    assert "fixed at 1s" in migrate.warnings
    build(project, "detector")


def test_dynamic_batch_and_the_mib_trap(project, migrate):
    line = (
        "trtexec --onnx=detector.onnx --saveEngine=detector.plan --fp16 "
        "--memPoolSize=workspace:4096MiB \\\n  --minShapes=images:1x3x640x640 "
        "--optShapes=images:4x3x640x640 --maxShapes=images:16x3x640x640"
    )
    recipe = migrate(line, convolution("images", "N,3,640,640"), "detector.onnx")
    assert (spans(recipe), recipe.builder.workspace) == ([{"N": "1/4/16"}], 4 << 30)
    assert "as 4096 bytes" in migrate.warnings
    build(project, "detector")


def test_two_inputs_that_share_both_dimensions(project, migrate):
    line = (
        "trtexec --onnx=encoder.onnx --saveEngine=encoder.plan --fp16 "
        "--minShapes=input_ids:1x1,attention_mask:1x1 "
        "--optShapes=input_ids:8x128,attention_mask:8x128 "
        "--maxShapes=input_ids:32x512,attention_mask:32x512 --timingCacheFile=timing.cache"
    )
    recipe = migrate(line, encoder(), "encoder.onnx")
    assert (spans(recipe), recipe.inputs) == ([{"b": "1/8/32", "s": "1/128/512"}], {})
    assert "Left out --timingCacheFile" in migrate.text
    build(project, "encoder")
    mainline = migrate(line, None, None, "--force", "--target", "tensorrt")
    assert mainline.builder.timing_cache == project.folder / "timing.cache"


def test_shapes_alone_and_fp16_bindings(project, migrate):
    line = (
        "trtexec --onnx=upscaler.onnx --saveEngine=upscaler.trt --shapes=input:1x3x256x256 --fp16 "
        "--inputIOFormats=fp16:chw --outputIOFormats=fp16:chw"
    )
    recipe = migrate(line, convolution(shape="1,3,h,w"), "upscaler.onnx")
    assert spans(recipe) == [{"h": "256", "w": "256"}]
    bindings = build(project, "upscaler")["bindings"]
    assert [spec["dtype"] for spec in bindings["inputs"] + bindings["outputs"]] == ["float16"] * 2


def test_a_quoted_name_with_a_colon(project, migrate):
    line = (
        "trtexec --onnx=classifier.onnx --saveEngine=classifier.plan "
        r"--optShapes=\'input_1:0\':8x224x224x3 --noTF32"
    )
    recipe = migrate(line, keras_classifier(), "classifier.onnx")
    assert (recipe.inputs["input_1:0"].shape, recipe.builder.tf32) == ((8, 224, 224, 3), False)
    build(project, "classifier")


def test_two_profiles(project, migrate):
    line = (
        "trtexec --onnx=ocr.onnx --saveEngine=ocr.plan --profile=0 --minShapes=x:1x3x48x32 "
        "--optShapes=x:8x3x48x160 --maxShapes=x:16x3x48x320 --profile=1 --minShapes=x:1x3x48x320 "
        "--optShapes=x:2x3x48x640 --maxShapes=x:4x3x48x1280 --fp16"
    )
    assert spans(migrate(line, convolution("x", "?,3,48,?"), "ocr.onnx")) == [
        {"batch": "1/8/16", "width": "32/160/320"},
        {"batch": "1/2/4", "width": "320/640/1280"},
    ]
    build(project, "ocr")


def test_int8_with_a_cache_and_a_calibration_shape(project, migrate):
    line = (
        "trtexec --onnx=segmenter.onnx --saveEngine=segmenter.plan --int8 --fp16 "
        "--calib=segmenter.cache --minShapes=input:1x3x512x512 --optShapes=input:2x3x512x512 "
        "--maxShapes=input:8x3x512x512 --optShapesCalib=input:1x3x512x512"
    )
    cache = project.write("segmenter.cache", "TRT-8601-EntropyCalibration2\ninput: 3d214285\n")
    recipe = migrate(line, convolution(shape="batch,3,512,512"), "segmenter.onnx")
    assert (recipe.precision, recipe.data) == ("int8", None)
    assert (recipe.calibration.cache, recipe.calibration.profile) == (cache, {"batch": 1})
    assert build(project, "segmenter")["precision"]["requested"] == "int8"


def test_a_benchmark_line_whose_scales_mean_nothing(project, migrate):
    line = (
        "trtexec --onnx=model.onnx --best --useCudaGraph --useSpinWait --noDataTransfers "
        "--warmUp=500 --duration=10 --dumpProfile --separateProfileRun 2>&1 | tee bench.log"
    )
    recipe = migrate(line, graphs.dense())
    assert (recipe.precision, recipe.data) == ("int8", None)
    assert "--best has no --calib" in migrate.warnings
    assert not Path("bench.log").exists()
    (path,) = Path().glob("*.yaml")
    assert "samples" in project.error("build", path, exits=2)
    np.save("samples.npy", graphs.normal(32, 32))
    project.write(path, path.read_text("utf-8") + "data: samples.npy\n")
    assert build(project, "model")["precision"]["compute_share"]["int8"] > 0


def test_fp32_islands(project, migrate):
    line = (
        "trtexec --onnx=vit.onnx --saveEngine=vit.plan --fp16 --precisionConstraints=obey "
        '--layerPrecisions="*/ReduceMean:fp32,*/Pow:fp32,/head/Softmax:fp32" '
        '--layerOutputTypes="*/Pow:fp32"'
    )
    recipe = migrate(line, transformer(), "vit.onnx")
    assert recipe.keep == dict.fromkeys(["*/ReduceMean", "*/Pow", "/head/Softmax"], "fp32")
    kept = {each["node"] for each in build(project, "vit")["precision"]["kept"]}
    assert kept == {"/norm/ReduceMean", "/norm/Pow", "/head/Softmax"}


def test_a_model_that_is_quantized_already(project, migrate):
    line = (
        "trtexec --onnx=model.qdq.onnx --saveEngine=model.int8.plan --stronglyTyped "
        "--builderOptimizationLevel=5 --profilingVerbosity=detailed --exportLayerInfo=layers.json "
        "--skipInference"
    )
    options = migrate(line, quantized(), "model.qdq.onnx").builder
    assert (options.optimization_level, options.layer_details) == (5, True)
    assert "removed" not in migrate.warnings
    assert build(project, "model.int8")["arithmetic"] == "int8"


def test_dla(project, migrate):
    formats = " --inputIOFormats=int8:dla_hwc4 --outputIOFormats=fp16:chw16"
    line = (
        "trtexec --onnx=backbone.onnx --saveEngine=backbone.dla.plan --useDLACore=0 "
        f"--allowGPUFallback --int8 --fp16 --calib=backbone.cache{formats} --memPoolSize=dlaSRAM:1"
    )
    refusal = project.run("init", "--trtexec", line, exits=2).stderr
    assert "--inputIOFormats: " in refusal and "--outputIOFormats: " in refusal
    recipe = migrate(line.replace(formats, ""), convolution(), "backbone.onnx")
    assert (recipe.target, recipe.builder.dla.gpu_fallback) == ("tensorrt", True)
    assert "Left out --memPoolSize=dlaSRAM" in migrate.text
    assert "there is no backbone.cache" in migrate.warnings


def test_windows_paths_a_plugin_and_old_tactics(project, migrate):
    line = (
        r"trtexec.exe --onnx=C:\models\net.onnx --saveEngine=C:\models\net.engine --fp16 "
        r"--plugins=C:\models\custom_ops.dll --tacticSources=-CUDNN,-CUBLAS,-CUBLAS_LT"
    )
    assert migrate(line).name == "net"
    assert '"C:/models/net.onnx"' in migrate.text and '["C:/models/custom_ops.dll"]' in migrate.text
    assert "Left out --tacticSources" in migrate.text
    migrate(line, convolution(), "net.onnx", "--force")
    assert "custom_ops.dll" in project.error("build", "new.yaml", "--check", exits=2)
    project.run("build", "new.yaml", "--set", "builder.plugins=[]")


def test_a_scalar_wildcards_and_an_empty_dimension(project, migrate):
    line = (
        "trtexec --onnx=decoder.onnx --saveEngine=decoder.plan --stronglyTyped "
        "--minShapes='tokens:1x1,step:scalar,past.*:1x8x0x64' "
        "--optShapes='tokens:1x1,step:scalar,past.*:1x8x128x64' "
        "--maxShapes='tokens:4x1,step:scalar,past.*:4x8x1024x64' --memPoolSize=workspace:8G"
    )
    recipe = migrate(line, decoder(), "decoder.onnx")
    assert [list(profile.values()) for profile in spans(recipe)] == [["1/1/4", "0/128/1024"]]
    assert recipe.inputs["past.key"] == recipe.inputs["past.value"]
    assert recipe.builder.workspace == 8 << 30
    build(project, "decoder")


def test_a_container_a_variable_and_a_portable_stripped_plan(project, migrate, monkeypatch):
    line = (
        'docker run --rm --gpus all -v "$PWD":/m builder-image trtexec --onnx=/m/${NAME}.onnx '
        "--saveEngine=/m/${NAME}.plan --fp16 --vc --hardwareCompatibilityLevel=ampere+ "
        "--stripWeights --refit"
    )
    monkeypatch.setenv("NAME", "model")
    recipe = migrate(line, convolution(), "model.onnx", "--target", "tensorrt")
    assert recipe.model.onnx == project.folder / "${NAME}.onnx"
    assert recipe.builder.model_dump(exclude_defaults=True) == {
        "version_compatible": True,
        "hardware_compatibility": "ampere_plus",
        "refit": True,
        "strip_weights": True,
    }
    assert migrate(line, None, None, "--force", "model.onnx").name == "model"
    assert "Left out --versionCompatible" in migrate.text
    if find_gpu() is None:  # TensorRT-RTX builds a refittable plan only on one
        assert "`builder.refit` needs a GPU" in project.error("build", "new.yaml", exits=4)
        project.write("new.yaml", migrate.text.replace(": true", ": false"))
    build(project, "model")


def test_a_model_that_takes_only_some_sizes_gets_its_step(project, migrate):
    text = """(float[1,1,h,w] x) => (float[1,2,h,w] y) {
        coarse = MaxPool<kernel_shape=[8,1], strides=[8,1]>(x)
        fine = Resize(coarse, , scales)
        y = Concat<axis=1>(x, fine)
    }"""
    line = "trtexec --onnx=model.onnx --minShapes=x:1x1x32x32 --maxShapes=x:1x1x96x96"
    (profile,) = migrate(line, graphs.model(text, scales=np.float32([1, 1, 8, 1]))).profiles
    assert (profile["h"].step, profile["w"].step) == (8, 1)
    build(project, "model")
