"""What nvcc made of the kernels, read from the installed extension. No GPU is needed."""

import functools
import importlib.util
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from emulator import CARDS
from ntkit.backend.cuda import gpu
from tools import ROOT, lacking, need, run

pytestmark = pytest.mark.slow

# By policy: its type's mangled name, and the instruction that must do its multiplying.
KERNELS = {
    "f32-split": ("7Split32", r"HMMA\.16816\.F32"),
    "f32-fma": ("3FmaIff", "FFMA"),
    "f32-fma64": ("3FmaIfd", "DFMA"),
    "f64-m16n8k4": ("8Tensor64ILi16", r"DMMA\.16x8x4"),  # From sm_100, two 8x8x4.
    "f64-m8n8k4": ("8Tensor64ILi8", r"DMMA\.(884|8x8x4)"),
    "f64-fma": ("3FmaIdd", "DFMA"),
}


@pytest.fixture
def native():
    try:
        return gpu.extension()
    except gpu.Unusable as error:
        lacking(f"the CUDA extension: {error}")


@functools.cache
def dump(option):
    wheels = importlib.util.find_spec("nvidia")
    folders = (
        [str(p) for top in wheels.submodule_search_locations for p in Path(top).glob("*/bin")]
        if wheels
        else []
    )
    path = os.pathsep.join([*folders, *os.get_exec_path()])
    if not all(shutil.which(program, path=path) for program in ("cuobjdump", "nvdisasm")):
        lacking("cuobjdump and nvdisasm")
    return "\n".join(
        run("cuobjdump", option, gpu.extension().__file__, env={**os.environ, "PATH": path})
    )


def functions(option):
    """The text about each function, by architecture and mangled name."""
    found = {}
    for part in dump(option).split("Fatbin elf code:")[1:]:
        architecture = int(re.search(r"arch = sm_(\d+)", part)[1])
        for text in re.split(r"Function\W+", part)[1:]:
            found[architecture, re.match(r"\w+", text)[0]] = text
    return found


def architectures(native):
    return [int(number) for number in native.ARCHITECTURES.split()]


def test_it_loads_with_no_driver_and_needs_no_cuda_library(native):
    need("readelf")
    linked = [line for line in run("readelf", "--dynamic", native.__file__) if "NEEDED" in line]
    assert linked and not [line for line in linked if re.search("cuda|torch|c10", line)]
    symbols = run("readelf", "--dyn-syms", "--wide", native.__file__)
    assert not [line for line in symbols if re.search(r" _*cuda[A-Z]", line)]


def test_work_on_a_cpu_never_loads_it(native):
    call = "import sys, ntkit; ntkit.ntk(ntkit.MLP([2, 4, 1]), ntkit.grid(2, 2))"
    loaded = f"print({native.__name__!r} in sys.modules)"
    assert run(sys.executable, "-c", f"{call}; {loaded}") == ["False"]


def test_every_architecture_has_every_kernel_and_later_cards_have_ptx(native):
    portable = architectures(native)[-1]
    if "NTKIT_CUDA_ARCHITECTURES" not in os.environ:
        assert architectures(native) in ([75, 80, 89, 90], [75, 80, 89, 90, 100, 120])
        assert (120 in architectures(native)) == (native.RUNTIME_VERSION >= 12080)
        portable = 90  # A card of 11.0 can use neither sm_100's machine code nor sm_120's PTX.
    kernels = Counter(arch for arch, name in functions("-res-usage") if "_kernel" in name)
    # Each policy packs, slices and has two fused kernels. Three more combine, three survey, two are
    # cosine passes, and one uploads the table.
    assert kernels == dict.fromkeys(architectures(native), 4 * len(KERNELS) + 9)
    assert re.findall(r"sm_(\d+)\.ptx", dump("-lptx")) == [str(portable)]


def test_no_kernel_spills(native):
    for (_, name), text in functions("-res-usage").items():
        stack, local = (int(re.search(rf"{key}:(\d+)", text)[1]) for key in ("STACK", "LOCAL"))
        # The library's sincos keeps one small array there, to reduce huge arguments.
        assert local == 0 and stack <= (40 if "cosine" in name else 0), text


@pytest.mark.parametrize("card", CARDS)
def test_shared_memory_fits_every_card_that_may_run_a_policy(native, card):
    code, limit = CARDS[card]
    assert set(native.policies()) == set(KERNELS)
    assert (
        max(size for oldest, size in native.policies().values() if oldest <= code) <= limit * 1024
    )
    for (architecture, _), text in functions("-res-usage").items():
        # None is static. From sm_90, the listing counts the system's own 1 KiB.
        assert int(re.search(r"SHARED:(\d+)", text)[1]) <= (1024 if architecture >= 90 else 0)


@pytest.mark.parametrize("policy", KERNELS)
def test_the_intended_instructions_are_there(native, policy):
    mangled, multiply = KERNELS[policy]
    seen = Counter()
    for (architecture, name), code in functions("-sass").items():
        multiplies = re.search(f"(fused|slice)_kernelINS0_{mangled}", name)
        if multiplies and architecture >= native.policies()[policy][0]:
            seen[architecture] += 1
            # A fused kernel has two loops of a whole step, and a slice kernel three of half a step.
            least = 64 if multiplies[1] == "fused" else 48
            assert len(re.findall(multiply, code)) >= least or architecture >= 100
            assert ("LDGSTS.E.BYPASS" in code) == (architecture >= 80)
            assert re.search("LDSM" if policy == "f32-split" else r"LDS(\.U)?\.128", code)
            assert "TF32" not in code and ("MMA." in code) == ("MMA" in multiply)
    assert seen == {a: 3 for a in architectures(native) if a >= native.policies()[policy][0]}


def configure(folder, *options, **environment):
    need("cmake")
    import pybind11

    python = (f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}")
    return "\n".join(
        run("cmake", "-S", ROOT, "-B", folder, *python, *options, env={**os.environ, **environment})
    )


@pytest.mark.parametrize(
    ("asked", "known", "built"),
    [
        ("AUTO", "sm_90 sm_100 sm_120", "75 80 89 90 100 120"),
        ("AUTO", "sm_90", "75 80 89 90"),
        ("90,80", "sm_90 sm_100 sm_120", "80 90"),
    ],
)
def test_newer_architectures_are_added_only_by_default_and_if_nvcc_knows_them(
    tmp_path, asked, known, built
):
    """The stand-in for nvcc lists what it knows, notes the options of the trial, and fails it."""
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(
        f'#!/bin/sh\ncase "$*" in *--list-gpu-code*) printf "%s\\n" {known};;\n'
        f'*) echo "$*" > "{tmp_path}/trial"; exit 1;; esac\n'
    )
    nvcc.chmod(0o755)
    options = "-DNTKIT_CUDA=AUTO", f"-DNTKIT_CUDA_ARCHITECTURES={asked}"
    configure(tmp_path / "build", *options, CUDACXX=str(nvcc))
    assert re.findall(r"code=sm_(\d+)", (tmp_path / "trial").read_text()) == built.split()


def test_the_build_switch(tmp_path):
    broken = {"CUDACXX": str(tmp_path / "missing")}
    assert "because NTKIT_CUDA is off" in configure(tmp_path, "-DNTKIT_CUDA=OFF")
    assert "no CUDA kernels, because" in configure(tmp_path, "-DNTKIT_CUDA=AUTO", **broken)
    with pytest.raises(AssertionError, match="NTKIT_CUDA is on, but"):
        configure(tmp_path, "-DNTKIT_CUDA=ON", **broken)
    if shutil.which("nvcc"):
        assert "does not work here" in configure(
            tmp_path, "-DNTKIT_CUDA=AUTO", "-DNTKIT_CUDA_ARCHITECTURES=75,81,90"
        )
    with pytest.raises(AssertionError, match="must be AUTO, ON or OFF"):
        configure(tmp_path, "-DNTKIT_CUDA=perhaps")
    with pytest.raises(AssertionError, match="numbers from 75 up"):
        configure(tmp_path, "-DNTKIT_CUDA=AUTO", "-DNTKIT_CUDA_ARCHITECTURES=70,80")
