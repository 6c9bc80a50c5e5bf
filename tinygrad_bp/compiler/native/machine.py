"""The host processor, and LLVM's compiler for it."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from functools import cache, lru_cache
from threading import Lock
from typing import Any, NamedTuple

from ...extras import import_extra

CACHED_MODULES = 32
_compiling = Lock()


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def lanes(self, length: int, itemsize: int) -> int:
        """How many elements of a row of this length to handle at once."""
        return min(self.vector_bytes // max(itemsize, 4), 1 << max(length - 1, 0).bit_length())


def _llvm() -> Any:
    return import_extra("llvmlite.binding", "native")


@cache
def host() -> Target:
    llvm = _llvm()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        size = 64, 32
    elif features.get("avx"):
        size = 32, 16
    else:
        size = 16, 16 if features.get("sse2") else 32
    return Target(llvm.get_host_cpu_name(), features.flatten(), *size)


class Code:
    """A compiled module. Its memory is freed with the last reference to it."""

    def __init__(self, text: str, target: Target) -> None:
        llvm = _llvm()
        # LLVM crashes unless these close last to first, which the garbage collector does not do.
        parts = ExitStack()
        weakref.finalize(self, parts.close).atexit = False
        with _compiling:
            # A context keeps every type and constant that it has seen, so each module has its own.
            context = parts.enter_context(llvm.create_context())
            module = parts.enter_context(llvm.parse_assembly(text, context))
            module.verify()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                target.cpu, target.features, opt=1, jit=True
            )
            engine = parts.enter_context(llvm.create_mcjit_compiler(module, machine))
            engine.finalize_object()
            self.run, self.help = map(engine.get_function_address, ("run", "help"))


compiled = lru_cache(CACHED_MODULES)(Code)
