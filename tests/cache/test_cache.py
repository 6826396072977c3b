import errno
import os
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

import slidebench
from made_up import slide_cohort
from slidebench import TileEncoderSpec
from slidebench.cache.keys import files_digest, spec_key
from slidebench.cache.store import Cache
from slidebench.files import new_hdf5, open_hdf5, write_bytes
from slidebench.parallel import thread_pool


def test_only_what_changes_the_output_changes_a_key():
    spec = TileEncoderSpec(name="a", build="torch.nn:Flatten", version="1")

    def key(**changes):
        return spec_key(spec.model_copy(update=changes))

    assert key() == key(name="b", licence="MIT", trained_on=("TCGA",), description="New words")
    assert len({key(), key(version="2"), key(mean=(0, 0, 0)), key(options={"start_dim": 1})}) == 4


def test_a_full_disk_keeps_the_old_file(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_bytes(Path("folder/a"), b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*folder/a"):
        write_bytes(Path("folder/a"), b"new")
    assert [file.read_bytes() for file in Path("folder").iterdir()] == [b"old"]


def test_prune_removes_only_what_is_asked(tiny, cli):
    def kinds():
        return [namespace["kind"] for namespace in cli("cache info --json").json["shelves"]]

    slide_cohort()
    slidebench.run(f"mean:{tiny}", "task.yaml")
    abandoned = Path("cache/v1/features/.old.partial")
    ended, going = Path("cache/v1/runs/ended"), Path("cache/v1/runs/going")
    abandoned.touch()
    for folder in (ended, going):
        write_bytes(folder / "worker-1.log", b"")
    for path in (abandoned, ended):
        os.utime(path, (0, 0))
    for line in ("cache prune", "cache prune --unused-for 1"):
        assert cli(line).code == 0 and kinds() == ["embeddings", "features", "predictions"]
    assert not abandoned.exists() and not ended.exists() and going.exists()
    assert cli("cache prune --name tiny").code == 0 and kinds() == ["embeddings", "predictions"]
    assert cli("cache prune --all").code == 0 and kinds() == []


def test_ctrl_c_does_not_wait_for_a_long_read():
    with pytest.raises(KeyboardInterrupt), thread_pool(1) as pool:
        endless = pool.submit(files_digest, [Path("/dev/zero")])
        while not endless.running():
            pass
        raise KeyboardInterrupt
    assert isinstance(endless.exception(), CancelledError)


def test_a_damaged_label_hides_no_namespace(cli):
    namespace = Cache().namespace("features", "key", "name")
    namespace.put("entry", {"values": [1]}, {})
    (namespace.folder / "label.json").write_text("")
    assert "(unnamed)" in cli("cache info").out


def test_metadata_is_read_while_the_entry_is_open_and_not_from_a_damaged_one():
    namespace = Cache().namespace("features", "key", "label")
    namespace.put("a", {"x": [1]}, {"name": "é"})
    with open_hdf5(namespace.path("a")):
        assert namespace.metadata("a") == {"name": "é"}
    namespace.path("cut").write_bytes(namespace.path("a").read_bytes()[:-1])
    for name, wrong in {"number": 1, "texts": ["{}", "{}"]}.items():
        with new_hdf5(namespace.path(name)) as file:
            file.attrs["facts"] = wrong
    assert [namespace.metadata(name) for name in ("cut", "number", "texts", "absent")] == [None] * 4
