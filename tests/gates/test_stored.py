import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright._tools import stored
from tilewright._tools.output import UsageError

ENTRIES = {"a 1x2": {"seconds": 2.0, "bytes": 7}, "b": {"seconds": 1.5e-05, "bytes": None}}


@pytest.fixture
def path(tmp_path):
    stored.write(tmp_path / "cpu.json", "baseline", ENTRIES)
    return tmp_path / "cpu.json"


values = st.none() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.dictionaries(st.text(), st.dictionaries(st.text(max_size=5), values), min_size=1))
def test_what_is_written_is_read(entries):
    with tempfile.TemporaryDirectory() as folder:
        stored.write(Path(folder, "file.json"), "baseline", entries)
        assert stored.read(Path(folder, "file.json"), "baseline") == entries


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=8, sort_keys=True).encode(),
        lambda text: text.replace("2.0,", "2,").replace("1.5e-05", "0.000015").encode(),
    ],
)
def test_an_editor_may_save_it_its_own_way(path, respell):
    path.write_bytes(respell(path.read_text()))
    assert stored.read(path, "baseline") == ENTRIES


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:90], "cut short at line 2"),
        (lambda text: "[1, 2]", "not a Tilewright baseline file"),
        (lambda text: text.replace("baseline", "evidence"), "not a Tilewright baseline file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2.*upgrade Tilewright"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), '"version" is "1"'),
        (lambda text: text.replace("entries", "rows"), '"entries" is missing'),
        (lambda text: text.replace("2.0,", "3.0,"), '"a 1x2" was edited'),
        (lambda text: text.replace('"b"', '"c"'), '"c" was edited'),
        (lambda text: text.replace('"b"', '"a 1x2"'), '"a 1x2" appears twice'),
        (lambda text: text.replace('  "b"', '<<<<<<< HEAD\n  "b"'), "merge conflict"),
    ],
)
def test_damage_is_named(path, damage, cause):
    path.write_text(damage(path.read_text()))
    with pytest.raises(UsageError, match=f"cpu.json: .*{cause}"):
        stored.read(path, "baseline")


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [(OSError(28, "No space left on device"), UsageError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_a_failed_recording_leaves_the_old_file_and_nothing_else(path, monkeypatch, trouble, raised):
    def fail(descriptor):
        raise trouble

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        stored.write(path, "baseline", {"c": {}})
    assert stored.read(path, "baseline") == ENTRIES
    assert list(path.parent.iterdir()) == [path]
