"""Sources in an object store, against the same files in a folder."""

import gzip
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import documents, json_lines, samples_of

from megatron_bridge import InputError, RecipeError
from megatron_bridge.data.cache import Cache
from megatron_bridge.data.cache.objects import fetch
from megatron_bridge.data.formats import find_files
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.stores.indexed import write_indexed
from megatron_bridge.storage.object_store import ObjectStore
from megatron_bridge.testing import Interrupt

SHARDS = {f"web/{n}.jsonl": json_lines(documents(40, seed=n)).encode() for n in range(4)}


@pytest.fixture
def put(workspace, bucket):
    """Writes files both under `data` in the workspace, and into the bucket."""
    store = ObjectStore(bucket)

    def put(files):
        for name, content in files.items():
            workspace.write(f"data/{name}", content)
            store.write(name, content)

    return put


def downloads(server):
    found = (path.split("/", 2)[2:] for method, path, _ in server.requests() if method == "GET")
    return sorted(key for each in found for key in each if key)


def test_a_url_finds_what_a_path_finds(workspace, bucket, put):
    names = "a/1.jsonl a/b/2.jsonl a/b-c/3.jsonl a/README.md a/.x/4.jsonl a/_SUCCESS ab/5.csv"
    names += " m/x.bin m/x.idx m/y.bin m/y.idx m/meta.json lone/z.bin"
    names += " hf/state.json hf/dataset_info.json hf/data-00000-of-00001.arrow hf/cache-1.arrow"
    put(dict.fromkeys([*names.split(), "odd/día=1/a b#%41.txt"], b"x"))

    def found(root, path):
        try:
            format, files = find_files(f"{root}/{path}", None)
        except InputError as error:
            return str(error).replace(root, "")
        return format, [str(file).removeprefix(root) for file in files]

    paths = "a a/1.jsonl a/* a/**/*.jsonl a/** */b* a/.x/* a/?.jsonl a* m m/x m/x.bin m/[xy] hf"
    for path in *paths.split(), "odd", "lone/z", "a/*.csv":
        assert found(bucket, path) == found(f"{workspace.folder}/data", path), path
    assert "there is no object or folder" in found(bucket, "a/none")


def test_each_kind_of_file_gives_the_samples_of_its_local_copy(workspace, bucket, put):
    np.save(array := io.BytesIO(), np.arange(200, dtype=np.uint16))
    (part,) = open_corpus(workspace.recipe({"data.train": workspace.text_of(5)})).splits["train"]
    write_indexed(part.store, workspace.folder / "set", 257)
    put({f"m/set.{x}": (workspace.folder / f"set.{x}").read_bytes() for x in ("bin", "idx")})
    put(
        SHARDS | {"ids.npy": array.getvalue(), "t.tsv.gz": gzip.compress(b"n\ttext\n1\ta, b\n" * 9)}
    )
    for path in "web", "m/set", "ids.npy", "t.tsv.gz":
        local, remote = f"{workspace.folder}/data/{path}", f"{bucket}/{path}"
        assert samples_of(workspace, remote) == samples_of(workspace, local)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_moves_to_a_bucket_and_resumes_on_wiped_nodes(workspace, bucket, put, streaming):
    put(SHARDS)
    cache = workspace.folder / "cache"

    def fit(path, *changes, hooks=()):
        data = {"train": {"path": path, "streaming": streaming}, "cache_dir": cache}
        shutil.rmtree(cache, ignore_errors=True)
        return workspace.fit({"data": data, "model.num_layers": 1}, *changes, hooks=hooks)[0]

    local, run = workspace.folder / "data/web", {"run_dir": workspace.folder / "moved"}
    fit(local, run, hooks=[Interrupt(at=1)])
    fit(f"{bucket}/web", run, hooks=[Interrupt(at=2)])
    assert fit(f"{bucket}/web", run).history == fit(local).history
    assert f"{bucket}/web" in (run["run_dir"] / "recipe.yaml").read_text()


def test_only_what_is_needed_is_downloaded_and_only_once(workspace, bucket, put, s3_server):
    put(SHARDS)

    def opened(**source):
        data = {"train": {"path": f"{bucket}/web", **source}, "cache_dir": workspace.folder / "c"}
        s3_server.requests()
        open_corpus(workspace.recipe({"data": data}))
        return downloads(s3_server)

    assert opened(streaming=True) == ["web/0.jsonl"]
    assert opened() == list(SHARDS)[1:]
    put({"web/2.jsonl": SHARDS["web/2.jsonl"].swapcase().replace(b"TEXT", b"text")})
    assert opened() == ["web/2.jsonl"]
    for copy in workspace.folder.glob("c/*/?.jsonl"):
        copy.unlink()
    assert opened() == []

    files, cache = find_files(f"{bucket}/web", None)[1], Cache(workspace.folder / "shared")
    with ThreadPoolExecutor(3) as ranks:
        copies, *others = ranks.map(lambda _: fetch(cache, files), range(3))
    assert (others, downloads(s3_server)) == ([copies, copies], list(SHARDS))
    copies[0].write_bytes(b"cut short")
    assert fetch(cache, files)[0].read_bytes() == SHARDS["web/0.jsonl"]


def test_an_outage_in_a_stream_is_no_bad_input(workspace, bucket, put, s3_server, monkeypatch):
    put(SHARDS)
    monkeypatch.setenv("MEGATRON_HOOKS_RETRY_SECONDS", "1.5")
    recipe = workspace.recipe({"data.train": {"path": f"{bucket}/web", "streaming": True}})
    shard = open_corpus(recipe).splits["train"][0].content.shards[1]
    s3_server.stop()
    with pytest.raises(RuntimeError, match=f"cannot read {bucket}/web/1.jsonl"):
        next(shard.records())
    s3_server.start()
    assert next(shard.records()).where == f"{bucket}/web/1.jsonl, line 1"


def test_errors_name_the_url(workspace, bucket, put):
    put({"bad.jsonl": b'{"text": "a"}\n{"text": \n', "z.zarr/zarr.json": b"{}", "a.txt": b"a"})
    for path, message in {
        f"{bucket}/bad.jsonl": f"{bucket}/bad.jsonl, line 2",
        f"{bucket}/z.zarr": "is a Zarr store, which cannot be read from a URL",
        f"{bucket}/data.py:build": "code is read from a local file",
    }.items():
        with pytest.raises(RecipeError, match=message):
            samples_of(workspace, path)
    files = find_files(f"{bucket}/a.txt", None)[1]
    put({"a.txt": b"b"})
    with pytest.raises(InputError, match=f"{bucket}/a.txt was changed while this job"):
        fetch(Cache(workspace.folder / "cache"), files)


@pytest.mark.parametrize(
    "url",
    [
        "https://host.invalid/a.txt",
        "abfs://container@host.invalid/a.txt",
        "az://container@host.invalid/a.txt",
        "s3://host.invalid#/a.txt",
        "s3://key:hunter2@bucket/a.txt",
    ],
)
def test_a_recipe_names_no_host_and_no_credentials(workspace, url):
    with pytest.raises(RecipeError, match=r"data\.train") as refusal:
        workspace.recipe({"data.train": url})  # which sends no request
    assert "hunter2" not in str(refusal.value)
