"""Lists what each TensorRT release and each GPU supports. Every row cites its source.

A source such as `importPad` or `checkEinsum` names a function in NVIDIA's ONNX parser
(github.com/onnx/onnx-tensorrt). The function is in `onnxOpImporters.cpp` or `onnxOpCheckers.cpp`,
unless the row names another file. `python -m trtbuild.targets.page` generates `docs/targets.md`
from these rows.
"""

from __future__ import annotations

import re

from trtbuild.targets.row_types import Feature, Form, GpuPrecision, Releases, Version

NEWEST_READ: Version = (11, 1)
"""The newest release whose parser source was read for this table.

Later releases get the same rewrites, but only their parser decides what is unsupported.
"""

MAINLINE = Releases()
EVERY = Releases(rtx=True)
TYPED = Releases((10,))  # 8.6 is weakly typed, so it accepts mixed dtypes.
TYPED_OR_RTX = Releases((10,), rtx=True)
RTX = Releases(None, rtx=True)

BF16, HALF, INTEGERS = ("bfloat16",), ("float16", "bfloat16"), ("int32", "int64")
_REDUCTIONS = " ".join(
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)
REWRITE = "replace this op with supported ones, in the model or in a custom pass (`passes.extra`)"
_CONSTANT = "make the axes constant, as plain Python numbers or a buffer"

# fmt: off
FEATURES = {
    "cpu_builds": Feature("builds with no GPU", RTX, "TensorRT-RTX guide, cpu-engines"),
    "int64": Feature("64-bit integers", TYPED_OR_RTX, "`NvInferRuntimeBase.h`, DataType"),
    "strong_typing": Feature("strongly typed networks, bf16, fp8, int4 and 16-bit Q/DQ",
        TYPED_OR_RTX, "`NvInfer.h`, NetworkDefinitionCreationFlag"),
    "weak_typing": Feature("precision flags, such as trtexec's `--fp16`",
        Releases(before=(11,)), "`NvInfer.h`, BuilderFlag"),
    "weakly_typed_dla": Feature("a DLA, for weakly typed networks only",
        Releases(before=(10, 8)), "TensorRT guide, work-with-dla; `sampleEngines.cpp`"),
    "strongly_typed_dla": Feature("a DLA, for strongly typed networks",
        Releases((11, 4)), "TensorRT guide, work-with-dla"),
    "attention": Feature("a network with several `Attention` nodes",
        Releases((10, 15), rtx=True), "importAttention is from 10.14, where a second node fails: "
        "NVIDIA/TensorRT#4705"),
    "attention_in_bodies": Feature("`Attention` inside If or Loop",
        RTX, "reported to fail on 10.16: NVIDIA/TensorRT#4739"),
    "data_dependent_shapes": Feature("NonZero and NonMaxSuppression",
        MAINLINE, "importNonZero, importNonMaxSuppression; RTX 1.7 builds neither"),
    "region_plugins": Feature("the plugins behind RoiAlign and DeformConv",
        MAINLINE, "importRoiAlign, importDeformConv; RTX holds RoiAlign's, but can create it "
        "only with a GPU, so a build on a CPU could not use it"),
    "efficient_nms_plugin": Feature("the plugin `EfficientNMS_TRT`",
        MAINLINE, "`plugin/efficientNMSPlugin`"),
    "batched_nms_plugin": Feature("the plugins `BatchedNMS_TRT` and `BatchedNMSDynamic_TRT`",
        Releases(before=(11,)), "`plugin/batchedNMSPlugin`"),
    "volume_sampling": Feature("GridSample on volumes", RTX, "`docs/operators.md`; RTX builds it"),
    "refit_drops_bias": Feature("a fault that drops a Gemm's bias from a refittable plan",
        Releases((11, 3), (11, 4)), "TensorRT 11.3.0 guide, refitting-engines"),
    "shared_contexts": Feature("several CUDA graphs of one execution context",
        RTX, "the guides advise one each; RTX 1.6 is right if each graph keeps its own sizes"),
}

OPSETS: dict[Version, int] = {(8, 6): 17, (10,): 20, (10, 14): 24}
"""The newest opset that the parser's `docs/operators.md` lists, keyed by the first such release."""

IMPORTERS: dict[Version, str] = {
    (8, 6): f"""Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool
        BatchNormalization Cast Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose
        Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand
        EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool
        GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Identity If
        InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
        LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min
        Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QuantizeLinear RNN
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal {_REDUCTIONS}
        Relu Reshape Resize ReverseSequence RoiAlign Round Scan Scatter ScatterElements ScatterND
        Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth
        Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze
        Upsample Where Xor""",
    (10,): "CastLike DeformConv Gelu Hardmax Mish",
    (10, 4): "BlackmanWindow HammingWindow HannWindow",
    (10, 5): "STFT",
    (10, 9): "GroupNormalization",  # Older parsers know only the deprecated opset 18 version.
    (10, 14): "Attention",
    (10, 15): "RMSNormalization RotaryEmbedding TensorScatter",
    (11,): "Swish",
}
"""The standard ops that the parser supports, keyed by the release that added them."""

GPU_PRECISIONS = {
    "bf16": GpuPrecision((8, 0), "Ampere and later", "support matrix, Hardware and Precision"),
    "fp8": GpuPrecision((8, 9), "Ada and later", "support matrix, Hardware and Precision"),
}

FORMS = {
    # The parser adds an fp32 constant to these ops or rejects their dtype, so they stay in fp32.
    "fp16_gru": Form("GRU", "in fp16", Releases((10,), (10, 4)), "importGRU",
        dtypes=("float16",), wrong="the 1 in 1 - z becomes 0", in_fp32=True),
    "bf16_gru": Form("GRU", "in bf16", TYPED_OR_RTX, "importGRU", dtypes=BF16, in_fp32=True),
    "half_sequence_lengths": Form("GRU LSTM RNN", "in 16 bits, with sequence lengths",
        TYPED_OR_RTX, "`RNNHelpers.cpp`, clearMissingSequenceElements",
        lambda n: not n.lacks(4), HALF, in_fp32=True),
    "bf16_ops": Form("DeformConv GlobalLpPool GridSample HardSwish LpNormalization LpPool Mish "
        "NonMaxSuppression RoiAlign Shrink", "in bf16", TYPED_OR_RTX,
        "the importer of each; `docs/operators.md`", dtypes=BF16, in_fp32=True),
    "bf16_instance_norm": Form("InstanceNormalization", "in bf16", Releases((10,), (10, 7)),
        "importInstanceNormalization", dtypes=BF16, in_fp32=True),
    "half_ops": Form("Celu MeanVarianceNormalization Range", "in 16 bits", TYPED_OR_RTX,
        "the importer of each", dtypes=HALF, in_fp32=True),
    "half_mean": Form("Mean", "in 16 bits", TYPED_OR_RTX, "importMean",
        dtypes=HALF, wrong="the factor is read from half of a float", in_fp32=True),
    "half_signed_infinity": Form("IsInf", "in 16 bits, for one sign", Releases((10,), (10, 16)),
        "importIsInf", lambda n: 0 in n.attrs.values(), HALF, in_fp32=True),
    "bf16_open_clip": Form("Clip", "in bf16, with one bound computed and the other left out",
        TYPED_OR_RTX, "elementwiseClipHelper", lambda n: n.computes(1, 2) and n.lacks(1, 2), BF16,
        wrong="the missing bound becomes 0", in_fp32=True),
    "mixed_batch_norm": Form("BatchNormalization", "in 16 bits, with parameters of another dtype",
        Releases((10,), (10, 7)), "importBatchNormalization",
        lambda n: len({n.dtype(index) for index in range(5)}) > 1, HALF, in_fp32=True),

    # A pass rewrites each of the following variants.
    "half_without_state": Form("GRU RNN", "in 16 bits, with no initial state", TYPED,
        "importGRU, importRNN", lambda n: n.lacks(5), HALF, fixed_by="parser_forms"),
    "half_lstm_without_state": Form("LSTM", "in 16 bits, with no initial state",
        Releases((10,), (10, 16)), "importLSTM", lambda n: n.lacks(5, 6), HALF,
        fixed_by="parser_forms"),
    "half_scaled_gemm": Form("Gemm", "in 16 bits, with `alpha` or `beta`", Releases((10,), (11,)),
        "importGemm", lambda n: n.attrs.get("alpha", 1) != 1 or
        (n.attrs.get("beta", 1) != 1 and not n.lacks(2)), HALF, fixed_by="parser_forms"),
    "named_scatter_mode": Form("ScatterND", 'with `reduction="none"`', Releases((10,), (10, 9)),
        "importScatterND", lambda n: n.attrs.get("reduction") == "none", fixed_by="parser_forms"),
    "linear_sampling": Form("GridSample", 'with `mode="linear"`', TYPED, "importGridSample",
        lambda n: n.attrs.get("mode") == "linear", wrong="it samples the nearest pixel",
        fixed_by="parser_forms"),
    "cubic_sampling": Form("GridSample", 'with `mode="cubic"`', TYPED, "importGridSample",
        lambda n: n.attrs.get("mode") == "cubic", wrong="it samples the nearest pixel",
        fixed_by="grids"),
    "log_sum_exp": Form("ReduceLogSumExp", "of floats", EVERY, "importReduceLogSumExp",
        dtypes=("float32", *HALF), fixed_by="parser_forms",
        wrong="it overflows from 89, or 12 in fp16; 10.13 and older also ignore the `axes` input"),
    "log_softmax": Form("LogSoftmax", "", EVERY, "importLogSoftmax", fixed_by="parser_forms",
        wrong="it takes the log of a softmax, so a small probability gives -inf"),
    "mixed_power": Form("Pow", "with an exponent of another dtype", Releases(before=(10, 11)),
        "importPow", lambda n: "" != n.dtype(1) != n.dtype(0), ("float32", *HALF),
        fixed_by="parser_forms"),
    "integer_power": Form("Pow", "of integers", Releases(before=(10, 12)),
        "`importerUtils.cpp`, elementwiseCheck", dtypes=INTEGERS, fixed_by="parser_forms",
        fix="give it one constant exponent of 0 or more, or cast the base to float"),
    "negative_pads": Form("Pad", "with negative constant pads", Releases(before=(10, 4)),
        "`importerUtils.cpp`, convertOnnxPadding", lambda n: min(n.values(1), default=0) < 0,
        fixed_by="parser_forms"),
    "unnamed_kernel_shape": Form("Conv", "with computed weights and no `kernel_shape`",
        Releases(before=(10, 4)), "`importerUtils.cpp`, convMultiInput",
        lambda n: n.computes(1, 2) and "kernel_shape" not in n.attrs, fixed_by="parser_forms"),
    "empty_last_input": Form("Conv ConvTranspose DeformConv DequantizeLinear Gemm QuantizeLinear "
        "Slice Split Squeeze Trilu", "with a last input whose name is empty", EVERY,
        "the importer of each", lambda n: n.inputs[-1] is None, fixed_by="parser_forms"),
    "slice_without_axes": Form("Slice", "with no `axes`, and steps or fewer starts than axes",
        EVERY, "importSlice", fixed_by="parser_forms", test=lambda n: n.lacks(3) and
        (len(n.inputs) > 3 or (n.rank(0) and list(n.shape(1)) != [n.rank(0)]))),
    "unnamed_channel_axis": Form("DequantizeLinear QuantizeLinear", "by channel, with no `axis`",
        Releases(before=(10, 11)), "QuantDequantLinearHelper", fixed_by="parser_forms",
        test=lambda n: "axis" not in n.attrs and list(n.shape(1)) not in ([], [1]),
        wrong="it takes axis 0, where ONNX has 1"),
    "unnamed_sampling_ratio": Form("RoiAlign", "with no `sampling_ratio`", MAINLINE,
        "importRoiAlign",
        lambda n: "sampling_ratio" not in n.attrs, wrong="it takes 1, where ONNX has 0",
        fixed_by="parser_forms"),
    "odd_global_norm": Form("GlobalLpPool", "with an odd `p`", EVERY, "importGlobalLpPool",
        lambda n: n.attrs.get("p", 2) % 2, wrong="it takes no absolute values",
        fixed_by="parser_forms"),
    "capital_labels": Form("Einsum", "with capital letters", EVERY, "checkEinsum",
        lambda n: re.search("[A-Z]", n.attrs["equation"]), fixed_by="parser_forms"),
    "dynamic_identity_matrix": Form("EyeLike", "of a dynamic shape", EVERY, "importEyeLike",
        lambda n: not all(isinstance(size, int) for size in n.shape(0) or [None]),
        fixed_by="parser_forms"),
    "unnamed_triangle": Form("Trilu", "with no `upper`", EVERY, "importTrilu",
        lambda n: "upper" not in n.attrs, wrong="it takes the lower one", fixed_by="attributes"),
    "batch_first": Form("GRU LSTM RNN", "with `layout=1`", EVERY, "the importer of each",
        lambda n: n.attrs.get("layout"), wrong="it ignores the layout", fixed_by="attributes"),
    "scatter_reduction": Form("ScatterND", "with a reduction", EVERY, "importScatterND",
        lambda n: n.attrs.get("reduction", "none") != "none", fixed_by="scatter",
        fix="lower the profile's max, so that the rewrite stays within its size limit"),
    "dilated_pool": Form("AveragePool LpPool MaxPool", "with dilations", EVERY,
        "poolingCheckHelper",
        lambda n: max(n.attrs.get("dilations", [1])) > 1, fixed_by="pooling"),
    "pool_indices": Form("MaxPool", "with indices", EVERY, "checkMaxPool",
        lambda n: n.outputs > 1, fixed_by="pooling"),
    "batch_statistics": Form("BatchNormalization", "in training mode", EVERY,
        "checkBatchNormalization", lambda n: n.attrs.get("training_mode"), fixed_by="arithmetic"),
    "layer_statistics": Form("LayerNormalization", "with its statistics as outputs", EVERY,
        "`docs/operators.md`", lambda n: n.outputs > 1, fixed_by="inline_functions"),
    "cached_attention": Form("Attention", "with a cache, lengths, more outputs or `softcap`", EVERY,
        "`docs/operators.md`", fixed_by="inline_functions",
        test=lambda n: any(n.inputs[4:]) or n.outputs > 1 or n.attrs.get("softcap")),
    "filtered_resize": Form("Resize", "antialiased, cropping, symmetric or keeping the aspect",
        EVERY,
        "checkResize", fixed_by="resize", test=lambda n: n.attrs.get("antialias")
        or n.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"
        or n.attrs.get("coordinate_transformation_mode")
        in ("half_pixel_symmetric", "tf_crop_and_resize")),
    "sampling_off_images": Form("GridSample", "on data of a rank other than 4", MAINLINE,
        "`docs/operators.md`", lambda n: n.rank(0) not in (0, 4), fixed_by="grids"),
    "large_topk": Form("TopK", "with a K over 3840", EVERY, "`NvInfer.h`, addTopK",
        lambda n: max(n.values(1), default=0) > 3840, fixed_by="topk",
        fix="take a smaller k, or sort after the plan has run"),
    "extremes_of_a_vector": Form("ArgMax ArgMin", "of a vector", EVERY,
        "argMinMaxHelper; RTX 1.7 refuses it",
        lambda n: n.rank(0) == 1, fixed_by="parser_forms"),
    "zero_point": Form("DequantizeLinear QuantizeLinear", "with a zero point other than 0", EVERY,
        "QuantDequantLinearHelper", lambda n: any(n.values(2)), fixed_by="quantized"),
    "vector_times_stack": Form("MatMul", "of a vector and a stack of matrices", EVERY,
        "importMatMul",
        lambda n: n.rank(0) == 1 and n.rank(1) > 2, fixed_by="arithmetic"),
    "integer_product": Form("MatMul Relu", "of integers", EVERY, "importMatMul, activationHelper",
        dtypes=INTEGERS, fixed_by="arithmetic", fix="cast to float32 before this step"),
    "bool_reduction": Form("ReduceMax ReduceMin", "of bool", EVERY,
        "`importerUtils.cpp`, reduceTensor", dtypes=("bool",), fixed_by="arithmetic"),
    "uint8_inside": Form("ArgMax ArgMin Clip Concat Expand Gather GatherElements GatherND Pad "
        "ReduceMax ReduceMin Resize ScatterElements ScatterND Slice Split Tile TopK Trilu",
        "of uint8", EVERY, "the importer of each", dtypes=("uint8",), fixed_by="dtypes"),

    # No pass rewrites the following variants, so they are reported as errors.
    "integer_layers": Form("Einsum Gemm PRelu", "of integers", EVERY,
        "importGemm, importPRelu; `docs/operators.md`", dtypes=INTEGERS,
        fix="cast to float32 before this step"),
    "bool_images": Form("DepthToSpace Resize SpaceToDepth", "of bool", EVERY,
        "the importer of each",
        dtypes=("bool",), fix="cast to float32 before this step"),
    "computed_reduction_axes": Form(_REDUCTIONS, "with computed axes", EVERY,
        "`importerUtils.cpp`, reduceTensor", lambda n: n.computes(1), fix=_CONSTANT),
    "computed_squeeze_axes": Form("Squeeze Unsqueeze", "with computed axes",
        Releases(before=(10, 7)), "the importer of each", lambda n: n.computes(1), fix=_CONSTANT),
    "computed_sum_axis": Form("CumSum", "with a computed axis", Releases(before=(10, 8)),
        "importCumSum", lambda n: n.computes(1), fix=_CONSTANT),
    "computed_pad_axes": Form("Pad", "with computed axes", Releases(before=(10, 4)), "importPad",
        lambda n: n.computes(3), fix=_CONSTANT),
    "diagonal": Form("Einsum", "with a label twice in one operand", Releases(before=(10, 12)),
        "`NvInfer.h`, IEinsumLayer", lambda n: re.search(r"(\w)[\w. ]*\1", n.attrs["equation"]),
        fix="take the diagonal by indexing"),
    "even_window": Form("LRN", "with an even `size`, or one over 15", EVERY,
        "`NvInfer.h`, ILRNLayer",
        lambda n: n.attrs["size"] not in range(1, 16, 2), fix=REWRITE),
    "coupled_gates": Form("LSTM", "with `input_forget`", EVERY, "checkLSTM",
        lambda n: n.attrs.get("input_forget"), fix=REWRITE),
    "unequal_directions": Form("GRU LSTM RNN", "with other activations in each direction", EVERY,
        "the checker of each", fix="write one node for each direction",
        test=lambda n: n.attrs.get("direction") == "bidirectional"
        and (both := n.attrs.get("activations", []))[: len(both) // 2] != both[len(both) // 2 :]),
    "deformable_volumes": Form("DeformConv", "on volumes, or with unequal pads", TYPED_OR_RTX,
        "`docs/operators.md`", fix="pad before it, and apply it to images",
        test=lambda n: n.rank(0) > 4
        or (pads := n.attrs.get("pads", []))[: len(pads) // 2] != pads[len(pads) // 2 :]),
    "automatic_deconvolution": Form("ConvTranspose", "with `auto_pad` and `output_padding`", EVERY,
        "importConvTranspose", wrong="it ignores `output_padding`", fix="write the `pads` out",
        test=lambda n: n.attrs.get("auto_pad", "NOTSET") != "NOTSET"
        and any(n.attrs.get("output_padding", []))),
    "uncounted_scan_outputs": Form("Loop", "with scan outputs and no trip count", MAINLINE,
        "importLoop",
        lambda n: n.outputs > len(n.inputs) - 2
        and (n.lacks(0) or max(n.values(0), default=0) >= 2**31 - 1),
        wrong="those outputs get 1024 rows", fix="write each step into a tensor of fixed length"),
    "stateless_scan": Form("Scan", "with no state", EVERY, "importScan",
        lambda n: len(n.inputs) == n.attrs["num_scan_inputs"], fix=REWRITE),
    "other_noise": Form("RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "with a `dtype` other than fp32 or fp16", EVERY, "randomHelper",
        lambda n: n.attrs.get("dtype", 1) not in (1, 10), fix="draw in float32, and cast"),
}
# fmt: on
