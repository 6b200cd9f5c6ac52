"""Builds check.cpp and runs it where the extension cannot go: under emulators and sanitizers."""

import platform
import subprocess
import sys

import pytest

import ntkit
from tools import ROOT, need, run

pytestmark = pytest.mark.slow

x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)


def build(name, *options):
    need("cmake")
    folder = ROOT / "build" / name
    common = ["-DNTKIT_EXTENSION=OFF", "-DNTKIT_NATIVE_TESTS=ON"]
    run("cmake", "-S", ROOT, "-B", folder, *common, *options)
    run("cmake", "--build", folder, "--parallel", "2")
    return folder / "tests/native/native_check"


@x86_linux
def test_neon_under_emulation():
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = build(
        "aarch64",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        "-DNTKIT_WERROR=ON",
    )
    assert run("qemu-aarch64", program) == ["neon ok", "baseline ok"]


@x86_linux
def test_a_processor_without_avx_takes_the_baseline():
    need("qemu-x86_64")
    assert run("qemu-x86_64", "-cpu", "core2duo", build("host")) == ["baseline ok"]


@x86_linux
def test_no_instruction_set_shares_code_with_another():
    need("nm")
    objects = list(build("host").parents[2].glob("CMakeFiles/ntkit_*.dir/**/isa.cpp.o"))
    assert len(objects) == 3
    for path in objects:
        symbols = [line.split()[1:] for line in run("nm", "--defined-only", "--extern-only", path)]
        assert [name for kind, name in symbols if kind in "TWi"] == []


@x86_linux
def test_every_shape_under_address_and_undefined_behaviour_sanitizers():
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    program = build("sanitized", f"-DCMAKE_CXX_FLAGS_RELEASE={flags}")
    expected = [*ntkit.backends()["cpu"].isas, "avx512_shape"]
    assert run(program, "all") == [f"{name} ok" for name in expected]


@x86_linux
def test_the_threads_under_thread_sanitizer():
    need("setarch")
    program = build("thread-sanitized", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -fsanitize=thread")
    # GCC's runtime fails to start on kernels that spread addresses widely.
    command = ["setarch", "-R", program]
    assert run(*command, "teams") == ["teams ok"]
    planted = subprocess.run([*command, "race"], capture_output=True, text=True)
    assert planted.returncode != 0 and "data race" in planted.stderr
