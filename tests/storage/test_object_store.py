"""The client of an object store, and the URLs that name things there."""

import multiprocessing
import os
import pickle
import random
import signal
import threading
import time

import pytest

from megatron_bridge import InputError, RecipeError
from megatron_bridge.storage.locations import locate
from megatron_bridge.storage.object_store import RETRY_SECONDS, ObjectStore, StoreError


def test_what_is_written_in_pieces_is_read_in_ranges(bucket):
    store, content = ObjectStore(f"{bucket}/a folder"), random.Random(0).randbytes(9 << 20)
    store.write_pieces("x/é #1", [content[:5], memoryview(content)[5:]], len(content))
    store.write_pieces("x/empty", [], 0)
    assert b"".join(store.stream("x/é #1")) == content
    assert store.read_range("x/é #1", (8 << 20) - 2, 4) == content[(8 << 20) - 2 :][:4]
    assert (store.names(), store.names("x")) == (([], ["x"]), (["empty", "é #1"], []))
    assert store.read("x/empty") == b""
    with pytest.raises(FileNotFoundError):
        store.read("x/other")


def test_only_the_first_create_counts_even_if_its_answer_is_lost(bucket, s3_server):
    store = ObjectStore(bucket)
    with s3_server.outage_at("PUT .*/entry", seconds=0.1):
        assert store.create("entry", b"first")
    assert not store.create("entry", b"second")
    assert store.read("entry") == b"first"


def test_a_create_that_times_out_is_sent_again(bucket, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "200ms")
    s3_server.process.send_signal(signal.SIGSTOP)
    (waker := threading.Timer(0.5, s3_server.process.send_signal, [signal.SIGCONT])).start()
    try:
        assert ObjectStore(bucket).create("entry", b"first")
    finally:
        waker.join()


def test_retries_end_and_the_error_is_no_missing_object(bucket, s3_server):
    s3_server.stop()
    began = time.monotonic()
    with pytest.raises(StoreError, match=f"cannot read {bucket}/key: .*Check the URL"):
        ObjectStore(bucket, patience=0.3).read("key")
    assert time.monotonic() - began >= 0.3


def test_no_character_of_a_url_is_lost(bucket):
    names = ["run", "run#1", "run#2", "run?", "run%231", "run é"]
    for name in names:
        ObjectStore(f"{bucket}/{name}").write("name", name.encode())
    assert [ObjectStore(f"{bucket}/{name}").read("name").decode() for name in names] == names
    assert ObjectStore(bucket).names()[1] == sorted(names)


def test_ctrl_c_ends_the_retries(bucket, s3_server, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    s3_server.stop()
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        ObjectStore(bucket).read("key")
    assert caught.value.__context__ is None  # no request had failed yet
    s3_server.start()


def test_a_missing_bucket_is_named(bucket):
    store = ObjectStore("s3://no-such-bucket/run")
    for request in (store.names, lambda: store.read("key"), lambda: store.write("key", b"")):
        with pytest.raises(StoreError, match=r"s3://no-such-bucket/run.*NoSuchBucket"):
            request()


def test_bad_variables_are_named(bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(RETRY_SECONDS, "soon")
        with pytest.raises(InputError, match=f"{RETRY_SECONDS} is 'soon'"):
            ObjectStore(bucket)
        patch.setenv(RETRY_SECONDS, "1")
        patch.setenv("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1")
        patch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(InputError, match=r"no credentials .* Set AWS_ACCESS_KEY_ID"):
            ObjectStore(bucket).names()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_fork_gets_an_error_and_not_a_hang(bucket):
    ObjectStore(bucket).names()

    def use():
        with pytest.raises(InputError, match="spawn or forkserver"):
            ObjectStore(bucket).names()
        os._exit(7)

    child = multiprocessing.get_context("fork").Process(target=use, daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 7


def test_a_path_goes_to_other_ranks_without_credentials(bucket):
    path = locate(f"{bucket}/run")
    assert not path.exists()
    assert b"dummy" not in pickle.dumps(path)
    assert pickle.loads(pickle.dumps(path)) == path


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("S3://b/run/", "s3://b/run"),
        (" gs://b/a/run ", "gs://b/a/run"),
        ("s3:/b/run", "s3://b/run"),
    ],
)
def test_spellings_of_a_url(workspace, written, read):
    recipe = workspace.recipe({"remote_dir": written})
    assert recipe.to_dict()["remote_dir"] == read
    assert type(recipe).from_dict(recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("runs/remote", "such as s3://bucket/run"),
        ("https://b.invalid/run", "unless it is s3://, gs:// or az://"),
        ("s3://key:hunter2@b/run", "environment variables"),
        ("s3://b/run?X-Amz-Signature=hunter2", "environment variables"),
        ("s3://b#1/run", "such as s3://bucket/folder"),
        ("s3://b/../run", "such as s3://bucket/folder"),
        ("s3://b/run/checkpoints/step_00000004", "not a checkpoint's"),
    ],
)
def test_a_bad_remote_dir_is_refused_and_no_secret_is_quoted(workspace, written, advice):
    with pytest.raises(RecipeError, match=f"remote_dir: .*{advice}") as caught:
        workspace.recipe({"remote_dir": written})
    assert "hunter2" not in str(caught.value)
