import pytest
import torch

from ntkit.memory import _cgroup_room, format_bytes, free_bytes


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (12, "12 bytes"),
        (999_600, "1.0 MB"),
        (21.4e9, "21 GB"),
        (2**42, "4.4 TB"),
        (3e18, "3,000 PB"),
    ],
)
def test_format_bytes(size, text):
    assert format_bytes(size) == text


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.current": "700\n",
            "sys/fs/cgroup/job/memory.stat": "anon 400\nfile_mapped 9\nfile 300\nshmem 100\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/job\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/job/memory.stat": "shmem 1\ntotal_cache 300\ntotal_shmem 100\n",
        },
    ],
)
def test_a_job_schedulers_limit_counts_and_shared_memory_is_not_free(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _cgroup_room(str(tmp_path)) == [500]


@pytest.mark.parametrize("started", [False, True])
def test_a_gpus_cached_memory_counts_as_free(started, monkeypatch):
    """Only the driver's answers are made up. Torch's own readers of them say what to expect."""
    stats = {
        f"{kind}_bytes": {"all": {"current": size, "peak": 9000}, "large_pool": {"current": 1}}
        for kind, size in (("reserved", 700), ("allocated", 200))
    }
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: started)
    monkeypatch.setattr(torch._C, "_cuda_memoryStats", {1: stats}.__getitem__, raising=False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3000, 8000))
    gpu = torch.device("cuda", 1)
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    assert cached == 500 * started and free_bytes(gpu) == 3000 + cached
