import gc
import logging
import os
import shutil
import subprocess
from contextlib import closing

import object_store
import pytest
import shared_gpus
import torch
import torch._inductor.config
from forks import start_fork_server
from hypothesis import settings
from jobs import ROOT, Job, environment, wait_until

pytest.register_assert_rewrite("support")
from support import Workspace  # noqa: E402

from megatron_bridge import garbage_collection  # noqa: E402
from megatron_bridge.data.workers import usable_cores  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

object_store.reach_no_store()

# Tiny models gain nothing from more threads, and crawl with them when the cores are busy.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Vector instructions would take far longer to compile. A process cannot switch them part-way.
torch._inductor.config.cpp.vec_isa_ok = False
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
# Collect rarely: with torch and every test module loaded, a full collection takes half a second.
gc.set_threshold(100_000, 10, 10)

# A worker takes a whole file, so a long one must not start last.
LONGEST_FILES = ["clusters", "compiled_runs", "failures", "compile", "verify", "resume", "layouts"]
LONGEST_FILES += ["parity", "own_layers", "transformers_modules", "import_forms"]
LONGEST_FILES += ["sharding", "sequence_and_context_parallel", "pretrained", "trackers", "doctor"]
LONGEST_FILES += ["benchmark", "moe", "examples", "low_precision", "formulas", "command"]
MOST_WORKERS = 8


def pytest_xdist_auto_num_workers():
    return min(usable_cores() + 1, MOST_WORKERS)  # many tests wait, for a watchdog or a signal


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked `slow`")


def is_slow(item):
    return item.get_closest_marker("slow") and not item.get_closest_marker("quick")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]
    places = {f"test_{name}": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shared_cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", f"{shared_cache}/huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _fork_server(worker_id, _private_token_cache):
    if worker_id != "master":  # a run of a few tests may never need it
        start_fork_server()


@pytest.fixture(autouse=True)
def _garbage_collected():
    """Collects the young generations after each test, which takes milliseconds.

    That frees a failed run, for which the trainer's next run would make a full collection.
    """
    yield
    gc.collect(1)
    failed = garbage_collection._failed_runs
    failed[:] = [run for run in failed if run() is not None]


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def notices(caplog):
    """What the trainer logs in this process."""
    caplog.set_level(logging.INFO, "megatron_bridge")
    return caplog


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("obstore")
    with closing(object_store.Server()) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    """The URL of a new bucket. During the test, every client goes to the server on loopback."""
    s3_server.start()
    with object_store.only_reaching(s3_server):
        yield s3_server.new_bucket()


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command against a real one-node SLURM on loopback."""
    if missing := [
        each for each in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(each)
    ]:
        pytest.skip(
            f"needs SLURM (Debian: slurmctld slurmd slurm-client munge); no {missing[0]} here"
        )
    if os.geteuid() != 0:
        pytest.skip("a private SLURM's node daemon needs root")
    folder = tmp_path_factory.mktemp("slurm")
    variables = {k: v for k, v in environment().items() if not k.startswith("SLURM")}

    def run(*arguments, cwd=folder, **more):
        env = variables | {"SLURM_CONF": str(folder / "slurm.conf")} | more
        options = {"capture_output": True, "text": True, "timeout": 200}
        return subprocess.run(list(map(str, arguments)), cwd=cwd, env=env, **options)

    with Job([ROOT / "scripts/local-slurm", folder], folder) as cluster:
        wait_until((folder / "slurm.conf").exists)
        wait_until(lambda: "idle" in run("sinfo", "--noheader").stdout, 60)
        yield run
        cluster.process.terminate()
        cluster.wait()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test of more ranks than there are GPUs shares them, in its fixtures too."""
    if not item.get_closest_marker("gpu"):
        return (yield)
    with shared_gpus.sharing(torch.cuda.device_count()):
        return (yield)
