"""Prints, as JSON, the classes, members and signatures of NVIDIA's bindings in a folder.

The bindings link to TensorRT's libraries but call them only to do work, so empty libraries are
enough to import them. This needs a C compiler and binutils.
"""

import ctypes
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def load_empty_libraries(module, folder):
    needed = re.findall(r"NEEDED.*\[(lib(?:nv|cu).*)\]", output_of("readelf", "-d", module))
    undefined = re.findall(r"(?m)^\s+U (\w+)$", output_of("nm", "-D", "-u", module))
    source = folder / "empty.c"
    source.write_text("".join(f"void {s}(void) {{}}\n" for s in undefined if "Py" not in s))
    for name in needed:
        output_of("cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, source)
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)


def members(owner):
    public = {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
    docs = {name: value.__doc__ or "" for name, value in public.items()}
    setters = [f"{n}=" for n, value in public.items() if getattr(value, "fset", None)]
    return docs | dict.fromkeys(setters, "") | {"__doc__": owner.__doc__ or ""}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (module,) = folder.glob("tensorrt_bindings/tensorrt*.so")
    load_empty_libraries(module, folder)
    sys.path.insert(0, str(folder))
    trt = importlib.import_module("tensorrt_bindings")
    classes = {name: value for name, value in vars(trt).items() if isinstance(value, type)}
    api = {
        name: members(value) | {"__init__": value.__init__.__doc__}
        for name, value in classes.items()
    }
    print(json.dumps(api | {"trt": members(trt)}))
