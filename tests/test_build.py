"""Which instruction sets CMake builds."""

import subprocess
from pathlib import Path

import pytest

from tilewright._runtime import cpu

cmake = pytest.importorskip("cmake")


@pytest.mark.parametrize(
    ("choice", "expected"), [("native", {"portable", cpu.USABLE_ISAS[-1]}), ("usable", set(cpu.USABLE_ISAS))]
)
def test_it_has_the_instruction_sets_that_a_full_build_would_run(tmp_path, choice, expected):
    options = [f"-DTILEWRIGHT_ISAS={choice}", "-DTILEWRIGHT_KERNEL_SERVER=ON"]  # the server needs no Python headers
    program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    subprocess.run([program, "-S", Path(__file__).parents[1], "-B", tmp_path, *options], check=True)
    built = {path.stem.removeprefix("kernels_") for path in tmp_path.glob("CMakeFiles/kernels_*.dir")}
    assert built == expected
