"""The next writer removes a killed writer's files, and nobody else's."""

import os
import signal
import subprocess
import sys

from megatron_bridge.convert.destination import new_folder
from megatron_bridge.storage.durable import write_durably

KILLED = """
import os, pathlib, sys
from megatron_bridge.convert.destination import new_folder

with new_folder(pathlib.Path(sys.argv[1])) as partial:
    (partial / "weights").write_text("half")
    os.kill(os.getpid(), 9)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def export(out):
    with new_folder(out) as partial:
        (partial / "weights").write_text("whole")


def test_an_export_removes_a_killed_ones_folder(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "a"], timeout=60)
    assert (killed.returncode, len(list(tmp_path.glob(".a.*.partial")))) == (-signal.SIGKILL, 1)
    (tmp_path / ".b.0123abcd.partial").mkdir()  # the first release's, which has no lock
    users = [".b.mine.partial", ".c.0123abcd.partial", ".d.0123abcd.lock", "b.partial"]
    for name in users:
        (tmp_path / name).write_text("mine")
    export(tmp_path / "b")
    assert names(tmp_path) == sorted([*users, "b"])


def test_a_live_export_is_left_alone(tmp_path):
    with new_folder(tmp_path / "a") as live:
        (live / "weights").write_text("first")
        export(tmp_path / "b")
        with new_folder(tmp_path / "a"):
            pass
    assert (names(tmp_path), (tmp_path / "a/weights").read_text()) == (["a", "b"], "first")


def test_another_hosts_folder_goes_only_after_an_hour_of_silence(tmp_path):
    (lock := tmp_path / ".a.0123abcd.lock").write_text("megatron-hooks on another-host\n")
    (partial := tmp_path / ".a.0123abcd.partial").mkdir()
    (partial / "weights").touch()
    for path in (lock, partial):
        os.utime(path, (0, 0))
    export(tmp_path / "b")
    assert partial.exists()
    os.utime(partial / "weights", (0, 0))
    export(tmp_path / "c")
    assert names(tmp_path) == ["b", "c"]


def test_no_temporary_name_leads_to_another_file(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "file").write_text("mine")
    (tmp_path / "rollbacks.partial").symlink_to(mine / "file")
    (tmp_path / ".out.0123abcd.partial").symlink_to(mine)
    write_durably(tmp_path / "rollbacks.json", b"[]")
    export(tmp_path / "out")
    assert (names(tmp_path), (mine / "file").read_text()) == (
        ["mine", "out", "rollbacks.json"],
        "mine",
    )
