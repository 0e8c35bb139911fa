"""Processes that prepare at once, without locks."""

import errno
import fcntl
import multiprocessing
import os
import socket
import time

import pytest
from support import END, documents, json_lines

from megatron_bridge import RecipeError
from megatron_bridge.data import formats
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.stores import prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

FORK = multiprocessing.get_context("fork")
TEXTS = documents(300)
TOKENS = [token for text in TEXTS for token in [*text.encode(), END]]


@pytest.fixture
def recipe(workspace):
    path = workspace.write("a.jsonl", json_lines(TEXTS))
    data = {"train": path, "cache_dir": workspace.folder / "cache", "packing": True}
    return workspace.recipe({"data": data})


def assert_whole(recipe):
    corpus = open_corpus(recipe, workers=1)
    assert next(corpus.splits["train"][0].store.scan())[1].ids.tolist() == TOKENS


def scratch_folders(recipe):
    return list(recipe.data.cache_dir.glob("*.partial"))


@pytest.fixture
def start_node(recipe):
    """Starts a preparation, which halts half-way until `go_on` is released."""
    started = []

    def start(host=None, lock_error=None):
        halted, go_on = FORK.Semaphore(0), FORK.Semaphore(0)

        def flock(*_):
            if lock_error:
                raise OSError(lock_error, os.strerror(lock_error))

        def slowly(*arguments, read=formats.read_records):
            for number, record in enumerate(read(*arguments)):
                if number == 150:
                    halted.release()
                    go_on.acquire(timeout=60)
                yield record

        def work():
            fcntl.flock, formats.read_records = flock, slowly
            if host:
                socket.gethostname = lambda: host
            assert_whole(recipe)

        started.append(node := FORK.Process(target=work))
        node.start()
        node.go_on = go_on
        assert halted.acquire(timeout=60)
        return node

    yield start
    for node in started:
        node.kill()
        node.join()


@pytest.mark.parametrize("at_once", [False, True])
def test_nodes_without_locks_commit_a_whole_cache(recipe, start_node, monkeypatch, at_once):
    nodes = [start_node(), start_node("b", errno.ENOLCK), start_node("c", errno.ENOSYS)]
    assert len(scratch_folders(recipe)) == 3
    for node in nodes:
        node.go_on.release()
        node.join(0 if at_once else 60)
    for node in nodes:
        node.join(60)
    assert ([node.exitcode for node in nodes], scratch_folders(recipe)) == ([0, 0, 0], [])
    monkeypatch.setattr(formats, "read_records", lambda *_: pytest.fail("tokenised again"))
    open_corpus(recipe).check()
    assert_whole(recipe)


def test_what_a_killed_preparation_left_is_removed_and_live_work_is_not(recipe, start_node):
    elsewhere = start_node("b")
    (far,) = scratch_folders(recipe)
    live = start_node()
    kept = set(scratch_folders(recipe))
    for node in (start_node(), elsewhere):
        node.kill()
        node.join()
    assert_whole(recipe)
    assert set(scratch_folders(recipe)) == kept
    for folder in kept:
        for path in [folder, *folder.iterdir()]:
            os.utime(path, (time.time() - 86400,) * 2)
    assert_whole(recipe)
    assert set(scratch_folders(recipe)) == kept - {far}
    live.go_on.release()
    live.join(60)
    assert (live.exitcode, scratch_folders(recipe)) == (0, [])


def test_a_full_disk_gives_one_message_and_leaves_nothing(workspace, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(prepare, "write_tokens", full)
    train = [workspace.write(f"{name}.txt", name * 99) for name in "abc"]
    recipe = workspace.recipe({"data": {"train": train, "cache_dir": workspace.folder / "cache"}})
    with pytest.raises(RecipeError, match=r"the disk of the token cache in .* is full") as caught:
        open_corpus(recipe)
    assert len(caught.value.problems) == 1
    assert not list(recipe.data.cache_dir.glob("*/"))
