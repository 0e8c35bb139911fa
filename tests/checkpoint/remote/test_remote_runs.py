"""A run whose home is an object store, on a real S3 server. Each job has new local scratch."""

import json
import re

import pytest
from support import DP2, TP2, Probe, assert_same_metrics, command, same_weights

from megatron_bridge import (
    Hook,
    InputError,
    RecipeError,
    SaveError,
    evaluate_checkpoint,
    export_checkpoint,
    read_weights,
)
from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Parent, read_manifest
from megatron_bridge.checkpoint.run_folder import (
    read_metrics,
    read_parent,
    read_rollbacks,
    read_status,
)
from megatron_bridge.errors import RestartableError
from megatron_bridge.planning.from_checkpoint.record_rules import released_splits
from megatron_bridge.storage.locations import key_of, locate
from megatron_bridge.storage.object_store import RETRY_SECONDS, ObjectStore, StoreError
from megatron_bridge.testing import Interrupt

SETTINGS = {"train.train_iters": 8, "model.num_layers": 1, "hooks.checkpoint.every": 2}


@pytest.fixture
def url(bucket):
    return f"{bucket}/run"


@pytest.fixture
def unbroken(shared_workspace):
    return shared_workspace.reference(SETTINGS)


@pytest.fixture
def job(shared_workspace, url):
    def job(*overrides, **options):
        return shared_workspace.fit(SETTINGS, {"remote_dir": url}, *overrides, **options)[0]

    return job


def names(url):
    return [
        path.name.removeprefix("step_").lstrip("0")
        for path in (locate(url) / "checkpoints").iterdir()
    ]


def contents(url):
    store = ObjectStore(url)
    return {each.key: store.read(each.key) for each in store.objects()}


def assert_is(url, unbroken):
    assert [line["loss"] for line in read_metrics(locate(url))] == unbroken.column("loss")
    assert same_weights(dict(read_weights(url)), dict(read_weights(unbroken.checkpoint())))
    assert read_status(locate(url))["state"] == "finished"


class RollsBack(Hook):
    rewinds = False
    _has_asked: bool = False

    def on_step_end(self, event):
        if event.step == 4:
            event.run.request_save(tag="marked")
        if event.step == 5 and not event.run.rollbacks:
            event.run.request_rollback("a spike", before=4, skip_data=True)


def test_a_run_resumes_from_the_store_alone_and_leaves_no_litter(job, url, unbroken):
    class Saves(Probe):
        def on_checkpoint_saved(self, event):
            self._seen.append((str(event.path), len(read_weights(event.path))))

    job(hooks=[Interrupt(at=3)])
    assert read_status(locate(url))["state"] == "interrupted"
    resumed = job(hooks=[Saves()])
    assert_is(url, unbroken)
    assert resumed.history == unbroken.history
    assert resumed.seen[-1] == (f"{url}/checkpoints/step_00000008", len(read_weights(url)))
    assert not (resumed.result.directory / "checkpoints").exists()
    assert names(url) == ["4", "6", "8"]
    stored = contents(url)
    assert sum(key.endswith(".bin") for key in stored) == 3
    assert sum(key.endswith("/metrics.jsonl") for key in stored) == 1
    assert sum(key.startswith("journal/") for key in stored) == 4
    assert not any(b"dummy" in content for content in stored.values())
    assert job().result.reason == "had reached the recipe's duration already"


@pytest.mark.slow
def test_each_rank_reads_only_the_ranges_that_it_needs(job, url, unbroken, s3_server):
    job(hooks=[Interrupt(at=4)], layout=TP2)
    size = sum(len(content) for key, content in contents(url).items() if "4/rank_" in key)
    s3_server.requests()
    job(hooks=[Interrupt(at=6)], layout=TP2)
    reads = [
        each
        for method, path, each in s3_server.requests()
        if (method, path[-4:]) == ("GET", ".bin")
    ]
    read = sum(int(b) + 1 - int(a) for a, b in (re.findall(r"\d+", each) for each in reads))
    assert size <= read < 1.1 * size  # two ranks, and only the norms are on both
    assert_same_metrics(job(layout=DP2), unbroken)


def test_a_large_indexs_lookup_is_one_request(job, url, unbroken, monkeypatch, s3_server):
    monkeypatch.setattr("megatron_bridge.checkpoint.index._SMALL_INDEX", 0)
    job(hooks=[Interrupt(at=4)])
    assert (locate(f"{url}/checkpoints/step_00000004") / "lookup.jsonl").is_file()
    s3_server.requests()
    job()
    assert sum(m == "GET" and "lookup" in path for m, path, _ in s3_server.requests()) == 1
    assert_is(url, unbroken)


def test_a_rollback_and_its_tags_outlast_the_scratch(job, url, shared_workspace):
    expected = shared_workspace.fit(SETTINGS, hooks=[RollsBack()])[0]

    class Fails(Hook):
        def on_step_start(self, event):
            if event.run.rollbacks:
                raise RuntimeError("the node is lost")

    with pytest.raises(Exception, match="the node is lost"):
        job(hooks=[RollsBack(), Fails()])
    assert names(url) == ["2", "4.abandoned"]
    assert "the node is lost" in read_status(locate(url))["reason"]
    job(hooks=[RollsBack()])
    assert_is(url, expected)
    assert read_rollbacks(locate(url)) == read_rollbacks(expected.result.directory)


def test_a_tag_after_a_resume_changes_no_object_of_the_job_before(job, url):
    class Tags(Hook):
        def on_train_start(self, event):
            event.run.request_save(tag="late")
            event.run.request_stop("tagged")

    job(hooks=[Interrupt(at=2)])
    before = {key: content for key, content in contents(url).items() if "/checkpoints/" in key}
    job(hooks=[Tags()])
    assert read_manifest(listing.committed(locate(url))[-1]).tags == ("late",)
    assert before.items() <= contents(url).items()


def test_a_damaged_checkpoint_is_set_aside(job, url, unbroken):
    job(hooks=[Interrupt(at=4)])
    data = locate(f"{url}/checkpoints/step_00000004") / "rank_00000.bin"
    ObjectStore(url).write(key_of(data), data.read_bytes()[:-9])
    done = command("inspect", url)
    assert (done.returncode, "DAMAGED: rank_00000.bin is cut short" in done.stdout) == (1, True)
    job()
    assert_is(url, unbroken)
    assert names(url) == ["4", "4.damaged", "6", "8"]


@pytest.mark.slow
@pytest.mark.parametrize("wakes_to", ["save", "roll back", "finish"])
def test_an_old_job_that_wakes_after_a_takeover_changes_nothing(
    job, url, unbroken, shared_workspace, tmp_path, wakes_to
):
    taken_over = {}

    class Sleeps(Hook):
        def on_step_end(self, event):
            if event.step == {"save": 6, "roll back": 5, "finish": 8}[wakes_to]:
                options = [f"{key}={value}" for key, value in SETTINGS.items()]
                options += [f"remote_dir={url}", f"run_dir={tmp_path}"]
                assert command("train", shared_workspace.file, *options).returncode == 0
                taken_over.update(contents(url))
                if wakes_to == "roll back":
                    event.run.request_rollback("a spike", before=3, skip_data=True)

    with pytest.raises(InputError, match="another job has taken it over"):
        job({"hooks.checkpoint.keep": 2, "optimizer.lr": 3e-3}, hooks=[Sleeps()])
    now = contents(url)
    assert taken_over.items() <= now.items()
    assert all(key.startswith("jobs/0000000001/") for key in now.keys() - taken_over.keys())
    assert_is(url, unbroken)


# Each is carried out, and its answer is lost. The journal's entry commits step 4.
MID_SAVE = ["step_00000004/rank_00000.bin", "step_00000004/manifest.json", "journal/0000000004"]


@pytest.mark.parametrize("request_", MID_SAVE)
def test_a_short_outage_in_a_save_is_waited_out(job, url, unbroken, s3_server, request_):
    with s3_server.outage_at(f"PUT .*{request_}", seconds=0.2):
        job()
    assert_is(url, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("request_", MID_SAVE)
def test_a_long_outage_ends_the_job_and_loses_no_checkpoint(
    job, url, unbroken, s3_server, request_, monkeypatch
):
    with monkeypatch.context() as patch, s3_server.outage_at(f"PUT .*{request_}", seconds=60):
        patch.setenv(RETRY_SECONDS, "0.3")
        with pytest.raises(SaveError, match=r"could not write s3://.*step_00000004"):
            job({"hooks.checkpoint.keep": 1})
    assert names(url)[-1] == ("4" if "journal" in request_ else "2")
    job()
    assert_is(url, unbroken)


def test_an_outage_during_a_resume_is_worth_a_restart(job, s3_server, monkeypatch):
    job(hooks=[Interrupt(at=2)])
    monkeypatch.setenv(RETRY_SECONDS, "0.1")
    with s3_server.outage_at("GET .*rank_00000.bin", seconds=60), pytest.raises(RestartableError):
        job()


def test_a_store_without_conditional_creates_is_refused(job, s3_server, request):
    s3_server.ignore_conditions(True)
    request.addfinalizer(lambda: s3_server.ignore_conditions(False))
    with pytest.raises(InputError, match="ignores conditional creates"):
        job()


def test_a_remote_branch_equals_its_remote_trunk(job, url, unbroken):
    job()
    trunk, fourth = contents(url), f"{url}/checkpoints/step_00000004"
    with pytest.raises(RecipeError, match="Give the branch another remote_dir"):
        job({"branch_from": fourth})
    branch = {"branch_from": fourth, "remote_dir": f"{url}-branch"}
    job(branch, hooks=[Interrupt(at=5)])
    assert job(branch).history == unbroken.history[4:]
    assert same_weights(dict(read_weights(f"{url}-branch")), dict(read_weights(url)))
    assert read_parent(locate(f"{url}-branch")) == Parent(run=url, checkpoint=fourth, step=4)
    assert contents(url) == trunk


def test_a_store_that_does_not_answer_is_not_taken_for_an_empty_one(
    url, s3_server, shared_workspace, monkeypatch
):
    monkeypatch.setenv(RETRY_SECONDS, "0.05")
    s3_server.stop()
    recipe = shared_workspace.recipe({"remote_dir": url})
    branch = shared_workspace.recipe({"branch_from": url})
    for read in (read_status, read_metrics, read_parent, read_rollbacks, listing.committed):
        with pytest.raises(StoreError):
            read(locate(url))
    for each in (recipe, branch):
        with pytest.raises(StoreError):
            released_splits(each)


def test_a_copy_of_a_local_run_is_read_and_goes_on(job, url, unbroken, shared_workspace):
    local = shared_workspace.fit(SETTINGS, hooks=[Interrupt(at=4)])[0]
    store, folder = ObjectStore(url), local.result.directory
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        store.write(str(file.relative_to(folder)), file)
    assert same_weights(dict(read_weights(url)), dict(read_weights(folder)))
    scratch = {"run_dir": job({"train.train_iters": 4}).result.directory}  # it only fetches
    job(scratch)
    assert_is(url, unbroken)


def test_scratch_is_not_mistaken_for_another_runs(job, url, unbroken, shared_workspace):
    with pytest.raises(RecipeError, match="holds a local run, which remote_dir would leave behind"):
        job({"run_dir": unbroken.result.directory})
    scratch = {"run_dir": job(hooks=[Interrupt(at=1)]).result.directory}
    for other in (None, f"{url}-2"):
        with pytest.raises(RecipeError, match=f"is the scratch folder of the run in {url}\\."):
            job(scratch, {"remote_dir": other})
    with pytest.raises(InputError, match=f"only the scratch folder of a remote run. Give {url}"):
        read_weights(scratch["run_dir"])
    with pytest.raises(RecipeError, match=rf"(?s){url} holds a run that .*another remote_dir"):
        job({"seed": 1})
    job(scratch)
    assert_is(url, unbroken)


def test_a_run_without_checkpoints_keeps_its_metrics_and_its_export(job, url, unbroken, notices):
    settings = {"hooks.checkpoint": False, "hooks.export": {}}
    exported = job(settings).result.directory / "export/model.safetensors"
    place = re.search(rf"Exported step 8 to {url}/(\S+)", notices.text)[1]
    stored = contents(url)
    assert stored[f"{place}/model.safetensors"] == exported.read_bytes()
    assert not any(key.endswith(".bin") for key in stored)
    assert job(settings).result.metrics["loss"] == unbroken.column("loss")[-1]


@pytest.mark.slow
def test_urls_serve_wherever_a_run_is_named(job, url, unbroken, shared_workspace, tmp_path):
    job()
    local, sixth = unbroken.checkpoint(6), f"{url}/checkpoints/step_00000006"
    options = {"split": "train", "samples": 4}
    assert evaluate_checkpoint(sixth, **options) == evaluate_checkpoint(local, **options)
    exports = [export_checkpoint(each, tmp_path / str(n)) for n, each in enumerate((sixth, local))]
    assert len({(folder / "model.safetensors").read_bytes() for folder in exports}) == 1
    started = [shared_workspace.fit(SETTINGS, {"init_from": each})[0] for each in (sixth, local)]
    assert started[0].history == started[1].history
    assert f"{url}: finished at step 8" in command("inspect", url).stdout
    assert json.loads(command("eval", url, "--split=train", "--samples=2").stdout)["step"] == 8
    shown = [command("data", each, "--step=7").stdout for each in (url, unbroken.result.directory)]
    assert shown[0] == shown[1] != ""
    done = command("inspect", f"{url}-2")
    assert (done.returncode, f"{url}-2 does not exist" in done.stderr) == (2, True)


@pytest.mark.slow
def test_the_launcher_records_a_killed_rank_in_the_store(url, shared_workspace, tmp_path):
    options = [f"remote_dir={url}", f"run_dir={tmp_path}", "--nproc=2", "hooks.checkpoint.every=1"]
    fault = "hooks.fault_injection={kind: kill, step: 4, rank: 0}"
    assert command("train", shared_workspace.file, *options, fault).returncode == 1
    status = read_status(locate(url))
    assert (status["state"], "SIGKILL" in status["reason"]) == ("failed", True)
