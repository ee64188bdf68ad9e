"""A real Triton server on loopback, from NVIDIA's wheel. It has only the Python backend."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

WHEELS = ["nvidia-pytriton==0.7.0", "numpy<2"]
STAND_IN = """
import json, os, sys
sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)  # which the backend ignores
import onnxruntime
import triton_python_backend_utils as backend

class TritonPythonModel:
    def initialize(self, args):
        self.folder = os.path.dirname(__file__)
        self.session = onnxruntime.InferenceSession(os.path.join(self.folder, "model.onnx"))
        self.outputs = [each["name"] for each in json.loads(args["model_config"])["output"]]

    def execute(self, requests):
        calls = [{each.name(): each.as_numpy() for each in r.inputs()} for r in requests]
        results = [zip(self.outputs, self.session.run(self.outputs, each)) for each in calls]
        with open(os.path.join(self.folder, "calls"), "a") as log:
            print(json.dumps([{n: v.shape for n, v in each.items()} for each in calls]), file=log)
        tensors = ([backend.Tensor(*pair) for pair in each] for each in results)
        return [backend.InferenceResponse(each) for each in tensors]
"""


def installed_in(folder):
    """Its Python backend misreads numpy 2's arrays, so both are kept out of the environment."""
    root = folder / "pytriton" / "tritonserver"
    if not (stub := root / "backends/python/triton_python_backend_stub").exists():
        install = ["pip", "install", "-q", "--no-deps", "--upgrade", "--target", folder, *WHEELS]
        subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
        shutil.copy(
            root / "python_backend_stubs" / sysconfig.get_python_version() / stub.name, stub
        )
    return root


class Server:
    def __init__(self, root, folder):
        import tritonclient.http

        self.repository = folder / "repository"
        self.repository.mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        libraries = [sysconfig.get_config_var("LIBDIR"), root.parents[1] / "nvidia_pytriton.libs"]
        environment = {
            "PYTHONPATH": os.pathsep.join([str(root.parents[1]), sysconfig.get_path("purelib")]),
            "PYTHONHOME": sys.base_prefix,
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        }
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    root / "bin/tritonserver",
                    f"--model-repository={self.repository}",
                    f"--backend-directory={root / 'backends'}",
                    "--model-control-mode=explicit",
                    "--allow-grpc=false",
                    "--allow-metrics=false",
                    "--http-address=127.0.0.1",
                    f"--http-port={port}",
                ],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )
        self.client = tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}", concurrency=8)
        while self.process.poll() is None:
            with suppress(OSError):
                if self.client.is_server_live():
                    return
            time.sleep(0.1)
        raise RuntimeError(self.log.read_text())

    def stop(self):
        self.client.close()
        self.process.terminate()
        self.process.wait()

    def refusal_of(self, model):
        """Why the packaged folder does not load as it is."""
        from tritonclient.utils import InferenceServerException

        self._take(model)
        try:
            self.client.load_model(model.name)
        except InferenceServerException as error:
            return str(error)

    def serve(self, model, onnx, *, queueing=""):
        """Loads the same config, but for its backend and its GPU. Gives the log of its calls."""
        folder = self._take(model)
        config = (folder / "config.pbtxt").read_text(encoding="utf-8")
        config = config.replace('platform: "tensorrt_plan"', 'backend: "python"')
        config = re.sub(r"KIND_GPU(\n  profile: .*)?", "KIND_CPU", config)
        config = config.replace("is_shape_tensor: true", "")  # only TensorRT's backend has those
        config = config.replace("dynamic_batching {}", f"dynamic_batching {{{queueing}}}")
        (folder / "config.pbtxt").write_text(config, encoding="utf-8")
        (folder / "1" / "model.py").write_text(STAND_IN)
        shutil.copy(onnx, folder / "1" / "model.onnx")
        self.client.load_model(model.name)
        return folder / "1" / "calls"

    def send(self, model, **inputs):
        from tritonclient.http import InferInput
        from tritonclient.utils import np_to_triton_dtype

        tensors = [
            InferInput(name, list(v.shape), np_to_triton_dtype(v.dtype)).set_data_from_numpy(v)
            for name, v in inputs.items()
        ]
        return self.client.async_infer(model, tensors)

    def _take(self, model):
        self.client.unload_model(model.name)
        shutil.rmtree(self.repository / model.name, ignore_errors=True)
        return Path(shutil.copytree(model, self.repository / model.name))
