import subprocess
import sys

from llarp_base import storage


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    path = tmp_path / "out [1].json"

    def slowly():
        yield "first, "
        storage.write_atomically(path, "the other's")
        assert path.read_text() == "the other's"
        yield "whole"

    storage.write_atomically(path, slowly())
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first, whole", [path])


def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    path = tmp_path / "out [1].json"
    script = "import os, sys, pathlib; from llarp_base.storage import write_atomically as write; "
    script += "write(pathlib.Path(sys.argv[1]), map(os._exit, [9]))"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    storage.write_atomically(path, "new")
    assert list(tmp_path.iterdir()) == [path]
