"""Lists every flag of trtexec 8.6 to 11.1, by what happens to it on conversion to a recipe.

A flag is translated to a recipe key, dropped with a note, or refused with an error.
"""

from __future__ import annotations


def _by_flag(groups: dict[str, str]) -> dict[str, str]:
    return {flag: reason for reason, flags in groups.items() for flag in flags.split()}


BUILDER_SWITCHES = {
    "versionCompatible": "version_compatible",
    "refit": "refit",
    "stripWeights": "strip_weights",
    "allowWeightStreaming": "weight_streaming",
}
BUILDER_NUMBERS = {
    "builderOptimizationLevel": "optimization_level",
    "maxAuxStreams": "aux_streams",
    "device": "device",
}
HARDWARE_LEVELS = {
    "none": "none",
    "ampere+": "ampere_plus",
    "sameComputeCapability": "same_compute_capability",
}
BOUNDS = ("minShapes", "optShapes", "maxShapes")
PLUGINS = ("staticPlugins", "plugins", "dynamicPlugins")
PRECISIONS = ("fp16", "bf16", "int8", "fp8", "int4", "best")
CALIBRATION = ("calib", "optShapesCalib", "minShapesCalib", "maxShapesCalib", "calibProfile")
LAYER_TYPES = ("precisionConstraints", "layerPrecisions", "layerOutputTypes")
SYNONYMS = {"vc": "versionCompatible", "nvtxMode": "profilingVerbosity"}

SWITCHES = (
    *BUILDER_SWITCHES,
    *PRECISIONS,
    *"stronglyTyped noTF32 heuristic weightless stripAllWeights allowGPUFallback useGpu".split(),
)
VALUED = (
    *BUILDER_NUMBERS,
    *BOUNDS,
    *PLUGINS,
    *CALIBRATION,
    *LAYER_TYPES,
    *"""onnx saveEngine shapes profile inputIOFormats outputIOFormats memPoolSize workspace sparsity
    timingCacheFile profilingVerbosity hardwareCompatibilityLevel runtimePlatform useDLACore
    computeCapabilities""".split(),
)
REMOVED_IN_11 = (*PRECISIONS, *CALIBRATION, *LAYER_TYPES, "weightless")

DROPPED = _by_flag(
    {
        "`trtbuild bench` does the timing": """iterations warmUp duration sleepTime idleTime streams
            infStreams threads exposeDMA useManagedMemory timeDeserialize timeRefit useCudaGraph
            persistentCacheRatio useSpinWait noDataTransfers separateProfileRun noCudaGraph
            noSpinWait includeDataTransfers avgRuns percentile exportTimes""",
        "`trtbuild bench --layers` times each layer": """dumpProfile exportProfile dumpLayerInfo
            exportLayerInfo""",
        "a build checks its own results; see `data` and `verify`": """loadInputs loadRefOutputs
            refPair accuracyAlgorithm accuracyThreshold atol rtol dumpOutput exportOutput
            dumpRawBindingsToFile saveDebugTensors saveAllDebugTensors""",
        "the plan is checked if there is a GPU, and timed only on request": """skipInference
            buildOnly""",
        "it affects how the plan is loaded, not how it is built": """asyncFileReader useRuntime
            leanDLLPath refitFromOnnx useProfile allocationStrategy weightStreamingBudget tempdir
            tempfileControls""",
        "see -v, --json and `trtbuild inspect`": """verbose monitorMemory getPlanVersionOnly
            dumpRefit dumpOptimizationProfile reportCapabilityDLA help h""",
        "removed in TensorRT 10, where batch and precision are always explicit": """explicitBatch
            explicitPrecision maxBatch batch""",
        "kernel selection uses TensorRT's defaults; see `builder.optimization_level`": """
            minTiming avgTiming maxTactics tilingOptimizationLevel l2LimitForTiling tacticSources
            noBuilderCache noCompilationCache errorOnTimingCacheMiss""",
        "`trtbuild build --tune` searches for the fastest variant": """setBuildRoute tuneBuildRoutes
            tuneBuildRouteFile tuningSearch tuningCacheFile tuningResultFile tuningTimeOut
            saveAllEngines dryRun continue helpBuildRoute""",
        "recipes have no such key, so TensorRT's default applies": """preview directIO pi
            pluginInstanceNorm ignoreParsedPluginLibs excludeLeanRuntime""",
        "every build lets attention run unfused where it must": "decomposableAttentions",
    }
)
REFUSED = _by_flag(
    {
        "trtbuild reads ONNX and PyTorch, not Caffe or UFF": """deploy model output uff uffInput
            uffNHWC""",
        "it builds nothing; see `trtbuild inspect` and `trtbuild verify --plan`": "loadEngine",
        "trtbuild does not support safety builds": """safe consistency restricted dumpKernelText
            remoteAutoTuningConfig safetyPlugins cpuOnly""",
        "`builder.dla` has only a core and a GPU fallback": """buildDLAStandalone layerDeviceTypes
            uint8AsymmetricQuantizationDLA adjustForDLA""",
        "it changes the plan in a way that no recipe key supports": """markDebug
            markUnfusedTensorsAsDebugTensors setPluginsToSerialize enablePluginOverride
            distributiveIndependence""",
    }
)
KNOWN = (*SWITCHES, *VALUED, *SYNONYMS, *DROPPED, *REFUSED)
