"""Runs the case table on the NEON kernels under qemu-user: `make neon`.

PyTorch and the float64 reference run natively. The extension's CPU kernels are replaced by calls to kernel_server.cpp,
which is built for Arm from the same kernel sources with the same flags.
"""

import argparse
import ctypes
import functools
import importlib.machinery
import importlib.util
import struct
import subprocess
import sys
from typing import Any

import torch

# In the order of DType in _native/tensor.h, where 0 stands for None and every 8-bit float for uint8.
_DTYPES = ["none", "float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]
_ERRORS = {1: IndexError, 2: ValueError}


def _numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


class Server:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._start()

    def _start(self) -> None:
        self._process: Any = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.signatures = {self._text(): self._text() for _ in range(self._number())}

    def _number(self) -> int:
        if len(data := self._process.stdout.read(8)) < 8:
            raise EOFError(f"the emulated process ended with status {self._process.wait()}")
        return struct.unpack("<q", data)[0]

    def _text(self) -> str:
        return self._process.stdout.read(self._number()).decode()

    def call(self, name: str, *arguments: Any) -> None:
        if self._process.poll() is not None:  # an earlier kernel crashed it
            self._start()
        storages: list[tuple[int, int]] = []
        pairs = zip(self.signatures[name], arguments, strict=True)
        encoded = b"".join(_encode(letter, value, storages) for letter, value in pairs)
        memories = [(ctypes.c_char * size).from_address(address) for address, size in storages]

        request = self._process.stdin
        request.write(_numbers(len(name)) + name.encode() + _numbers(len(storages)))
        for (address, size), memory in zip(storages, memories, strict=True):
            request.write(_numbers(size, address % 64))
            request.write(memory)
        request.write(encoded)
        request.flush()

        status, message = self._number(), self._text()
        for memory in memories:
            self._process.stdout.readinto(memory)
        if status:
            raise _ERRORS[status](message)


def _encode(letter: str, value: Any, storages: list[tuple[int, int]]) -> bytes:
    """One argument. A tensor's storage is added to `storages`, as its address and size."""
    if letter == "L":
        return _numbers(len(value)) + b"".join(_encode("T", item, storages) for item in value)
    if letter != "T":
        return struct.pack("<d" if letter == "r" else "<q", value)
    if value is None:
        return _numbers(0)
    storage = value.untyped_storage().data_ptr(), value.untyped_storage().nbytes()
    if storage not in storages:
        storages.append(storage)
    name = str(value.dtype).removeprefix("torch.")
    dtype, offset = (
        _DTYPES.index("uint8" if name.startswith("float8") else name),
        value.storage_offset() * value.itemsize,
    )
    return _numbers(dtype, storages.index(storage), offset, value.ndim, *value.shape, *value.stride())


def replace_kernels(server: Server) -> None:
    """Loads the extension ahead of the package, so that the package never sees the native kernels."""
    package: Any = importlib.util.find_spec("tilewright")
    spec: Any = importlib.machinery.PathFinder.find_spec("tilewright._C", package.submodule_search_locations)
    extension: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    extension.cpu_kernels = {name: functools.partial(server.call, name) for name in server.signatures}
    extension.usable_isas, extension.active_isa, extension.set_isa = ("neon",), lambda: "neon", lambda name: None
    sys.modules[spec.name] = extension


def main() -> int:
    server, *options = sys.argv[1:]
    torch.set_num_threads(2)  # as many as the server has
    replace_kernels(Server(["qemu-aarch64", server]))
    from tilewright._tools import catalog, evidence, verify

    parser = argparse.ArgumentParser(prog="neon.py SERVER", description=__doc__)
    catalog.add_ops_argument(parser)
    parser.add_argument("--quick", action="store_true", help="only the small cases, and each only once")
    evidence.add_record_argument(parser)
    args = parser.parse_args(options)

    checks = verify.verify_all(catalog.select(args.ops), ["neon"], quick=args.quick, jobs=1)
    print(verify.format_report(checks))
    if args.record:
        verify.record(args.record, checks, emulator="qemu-user")
    return int(any(check.failures for check in checks))


if __name__ == "__main__":
    sys.exit(main())
