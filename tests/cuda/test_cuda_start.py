"""How the CUDA backend starts: finding its libraries, compiling its kernels, and saying what stops it."""

import json
import subprocess
from pathlib import Path

import pytest

from reference.server import ROOT
from tests.support import cuda_shim
from tests.support.checkpoints import QWEN, TINY
from tests.support.launch import failure, launch, run


def test_kernels_are_compiled_once_and_again_if_their_file_is_damaged(card, shim_events, tmp_path):
    variables = card | shim_events.variables | {"XDG_CACHE_HOME": tmp_path}
    for damaged, compilations in [(False, 1), (True, 1), (False, 2)]:
        assert run("run", TINY, "Hi", "--max-tokens", 1, "--dtype", "float32", env=variables).returncode == 0
        assert len(shim_events["compile"]) == compilations
        [file] = (tmp_path / "tapetum/kernels").iterdir()
        if damaged:
            file.write_bytes(file.read_bytes()[:-9])


def test_kernels_come_from_the_folder_that_a_variable_names(card, tmp_path):
    source = (ROOT / "crates/tapetum-kernels/src/cuda/kernels/rows.cuh").read_text()
    (tmp_path / "rows.cuh").write_text(source.replace("/ size + epsilon", "/ size + 1.0f"))
    assert "self-test of norms" in failure(run("run", QWEN, "Hi", env=card | {"TAPETUM_KERNELS": tmp_path}))
    assert "TAPETUM_KERNELS" in failure(run("run", QWEN, "Hi", env=card | {"TAPETUM_KERNELS": tmp_path / "none"}))


def test_the_start_notices_attention_that_does_not_rescale_between_blocks(card, tmp_path):
    source = (ROOT / "crates/tapetum-kernels/src/cuda/kernels/flash.cuh").read_text()
    (tmp_path / "flash.cuh").write_text(source.replace("*= fades[index / 2 % 2]", "*= 1.0f"))
    line = failure(run("run", QWEN, "Hi", env=card | {"TAPETUM_KERNELS": tmp_path}))
    config = json.loads((QWEN / "config.json").read_text())
    tower = config["vision_config"]
    sizes = [config["hidden_size"] // config["num_attention_heads"], tower["embed_dim"] // tower["num_heads"]]
    assert "self-test of attention" in line and f"size: {min(sizes)}," in line


def test_libraries_are_found_in_the_folders_of_pips_wheels(card, tmp_path):
    shim = Path(card["LD_LIBRARY_PATH"]) / "shim.so"
    places = ["driver/libcuda.so.1", "site/nvidia/cu13/lib/libnvrtc.so.13", "site/nvidia/cublas/lib/libcublasLt.so.12"]
    for place in places:
        (tmp_path / place).parent.mkdir(parents=True)
        (tmp_path / place).symlink_to(shim)
    variables = card | {"LD_LIBRARY_PATH": tmp_path / "driver", "PYTHONPATH": tmp_path / "site"}
    with launch("serve", QWEN, "--dtype", "float32", env=variables) as server:
        assert "Host shim" in server.log


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--dtype", "float32"], {"SHIM_WRONG_PRODUCTS": 1}, ["self-test of linear"]),
        (["--dtype", "float32"], {"SHIM_WRONG_GRAPHS": 1}, ["self-test of replay"]),
        (["--dtype", "bfloat16"], {"SHIM_CAPABILITY": 75}, ["--dtype float16"]),
        ([], {"SHIM_CAPABILITY": 70}, ["7.5", "--device cpu"]),
        ([], {"SHIM_CAPABILITY": 990}, ["NVRTC 13.0 cannot compile", "sm_990", "nvidia-cuda-nvrtc --upgrade"]),
        ([], {"SHIM_VERSION": 11080}, ["CUDA 11"]),
        ([], {"SHIM_INIT_STATUS": 803}, ["does not start", "--device cpu"]),
        (["--device", "cuda"], {"SHIM_CARDS": 0}, ["sees no card"]),
        (["--device", "cuda:1"], {}, ["cuda:1", "there are 1"]),
        (["--tensor-parallel-size", "2"], {}, ["2 card(s)"]),
        (["--gpu-memory-utilization", ".032"], {}, ["weights", "KV cache", "--gpu-memory-utilization"]),
        (["--gpu-memory-utilization", ".034"], {}, ["lower --max-model-len", "--quantization"]),
    ],
)
def test_what_stops_the_start_is_named(card, flags, variables, words):
    line = failure(run("run", QWEN, "Hi", *flags, env=card | variables))
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("missing", "package"),
    [("libnvrtc.so.13", "nvidia-cuda-nvrtc"), ("libcublasLt.so.13", "nvidia-cublas"), ("libnccl.so.2", "nvidia-nccl")],
)
def test_a_card_with_a_missing_library_does_not_fall_to_the_cpu(card, tmp_path, missing, package):
    for name in cuda_shim.LIBRARIES:
        if name != missing:
            (tmp_path / name).symlink_to(Path(card["LD_LIBRARY_PATH"]) / name)
    # So that no real library of this machine's is found in its place.
    (tmp_path / missing).write_text("not a library")
    variables = card | {"LD_LIBRARY_PATH": tmp_path, "SHIM_CARDS": 2}
    assert f"pip install {package}" in failure(run("serve", QWEN, "--sharded", "true", env=variables))


def test_a_driver_that_lacks_a_function_does_not_fall_to_the_cpu(tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input='extern "C" int cuInit(unsigned) { return 0; }', text=True, check=True)
    line = failure(run("run", QWEN, "Hi", env={"LD_LIBRARY_PATH": tmp_path}))
    assert "too old" in line and "CUDA 12 or 13" in line


def test_a_driver_that_does_not_load_does_not_fall_to_the_cpu(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    line = failure(run("run", QWEN, "Hi", env={"LD_LIBRARY_PATH": tmp_path}))
    assert "driver does not load" in line and "--device cpu" in line


def test_without_a_card_auto_takes_the_cpu_and_says_why(card):
    with launch("serve", QWEN, env=card | {"SHIM_CARDS": 0}) as server:
        assert "using the CPU, as NVIDIA's driver sees no card" in server.log
