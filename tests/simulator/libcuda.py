"""A `libcuda.so.1` whose functions are Python's, for the real cuda-bindings to load."""

import ctypes
import logging
import os
import subprocess
import tempfile
from pathlib import Path

from .machine import OutOfMemory, machine

# cuda-bindings asks the dynamic linker for this one symbol, and then asks it for all the others.
_SOURCE = """
void *(*find)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = find(name);
    if (status) *status = 0;
    return 0;
}
"""
_OUT_OF_MEMORY, _LAUNCH_FAILED = 2, 719
_functions = {}


class Refusal(Exception):
    """An error code that a correct program may get, and handle."""

    def __init__(self, code):
        self.code = code


def export(*argument_types):
    """Offer a function under its own name. What it raises becomes an error code."""

    def register(function):
        def call(*arguments):
            try:
                function(*arguments)
            except Refusal as refusal:
                return refusal.code
            except OutOfMemory:
                return _OUT_OF_MEMORY
            except Exception as error:
                logging.getLogger("simulator").exception("%s failed", function.__name__)
                machine.faults.append(error)
                return _LAUNCH_FAILED
            return 0

        _functions[function.__name__] = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(call)
        return function

    return register


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _find(name):
    return ctypes.cast(_functions.get(name.decode()), ctypes.c_void_p).value


def load():
    """Once a library of this name is in the process, the dynamic linker looks for no other."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path]
        subprocess.run([os.environ.get("CC", "cc"), *flags], input=_SOURCE, text=True, check=True)
        library = ctypes.CDLL(path)
    _functions["cuGetProcAddress"] = library.cuGetProcAddress_v2
    ctypes.c_void_p.in_dll(library, "find").value = ctypes.cast(_find, ctypes.c_void_p).value
