"""`python tests/simulated_gpu ARGS...` runs `python ARGS...` on the simulated GPU.

With `--as-fallback` first, a real GPU is used if there is one. Where there is none and the simulator
cannot be built, ARGS run without either, and SIM_GPU_MISSING holds the reason.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The first has the runtime that torch was built with. It lacks the crt/ headers, which the second has.
HEADERS = ("nvidia/cu13/include", "triton/backends/nvidia/include")


class CannotBuild(Exception):
    pass


def build() -> Path:
    """Compiles the stand-in, once for each version of its source and of the headers."""
    folders = [Path(root, name) for name in HEADERS for root in sys.path if Path(root, name).is_dir()]
    if not (folders and folders[0].match(HEADERS[0]) and (types := folders[0] / "driver_types.h").exists()):
        raise CannotBuild("it needs torch's CUDA 13 build for Linux")
    source = HERE / "runtime.cpp"
    version = hashlib.sha256(source.read_bytes() + types.read_bytes()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simulated_gpu", version)
    library = cache / "libcuda.so.1"  # Under this name it also answers when torch opens the driver.
    if not library.exists():
        if shutil.which("g++") is None:
            raise CannotBuild("it needs g++")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:  # Two first runs may build at once.
            built = Path(scratch, library.name)
            flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
            subprocess.run(["g++", *flags, *(f"-I{f}" for f in folders), source, "-o", built], check=True)
            built.replace(library)
    return library


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def main(arguments: list[str]) -> None:
    if as_fallback := arguments[:1] == ["--as-fallback"]:
        arguments = arguments[1:]
    if not (as_fallback and has_gpu()):
        try:
            for variable, path in (("LD_PRELOAD", build()), ("PYTHONPATH", HERE / "startup")):
                os.environ[variable] = os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))
        except CannotBuild as reason:
            os.environ["SIM_GPU_MISSING"] = message = f"The simulated GPU cannot be built: {reason}."
            if not as_fallback:
                sys.exit(message)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
