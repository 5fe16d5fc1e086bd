import psutil
import pytest
from oracle import TEXTS, make_jobs, run, tiny_server

from grugkit.decoding import hardware


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Invalid buffer size: 20.00 GB",
        "DefaultCPUAllocator: can't allocate memory",
        "mat1 and mat2 shapes cannot be multiplied",
    ],
)
def test_each_way_of_running_out_of_memory_is_retried_and_nothing_else(message):
    def fail_when_wide(_, args):
        if len(args[0]) > 4:
            raise RuntimeError(message)

    server = tiny_server()
    jobs = make_jobs(server, TEXTS, [{"num_beams": 2}])[1]
    expected = run(server, jobs)[0]
    server.model.get_input_embeddings().register_forward_pre_hook(fail_when_wide)
    if "shapes" in message:
        with pytest.raises(RuntimeError, match="shapes"):
            run(server, jobs)
    else:
        outputs, work = run(server, jobs)
        assert outputs == expected and work.retries


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 5\ninactive_file 40\nactive_file 2"},
            342,
        ),
        (
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "900",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 40",
            },
            140,
        ),
        ({"memory.max": "max", "memory.current": "700", "memory.stat": ""}, 5000),
    ],
    ids=["version 2", "version 1", "no limit"],
)
def test_a_containers_limit_is_respected(files, expected, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n" * bool(text))
    machine = psutil.virtual_memory()._replace(available=5000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    assert hardware.free_bytes("cpu") == expected
