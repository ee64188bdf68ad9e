import json

import pytest

from trtbuild import RecipeError
from trtbuild.engine.plan_file import open_plan

MAINLINE = b"ftrt" + bytes(20) + bytes([10, 3, 0, 30]) + b"the rest"


def opened(folder, content):
    (folder / "net.plan").write_bytes(content)
    return open_plan(folder / "net.plan")


def test_a_plan_says_which_release_built_it(tmp_path):
    plan = opened(tmp_path, MAINLINE)
    assert (plan.flavor, plan.release, plan.header) == ("tensorrt", (10, 3, 0, 30), None)
    assert plan.content() == MAINLINE
    assert opened(tmp_path, b"ftrt\x09" + MAINLINE[5:]).release is None


def test_a_json_header_is_read_and_skipped(tmp_path):
    header = json.dumps({"names": {"0": "café"}}).encode()
    plan = opened(tmp_path, len(header).to_bytes(4, "little") + header + MAINLINE)
    assert (plan.header, plan.content()) == ({"names": {"0": "café"}}, MAINLINE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a TensorRT plan"),
        (b"\x02\0\0\0{}" + bytes(99), "not a TensorRT plan"),
        (b"\x02\0\0\0[]" + MAINLINE, "not a TensorRT plan"),
        (b"\xff\xff\0\0" + b"[" * 99_999, "not a TensorRT plan"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"vtrt" + bytes(12) + (99).to_bytes(8, "little") + bytes([1, 7, 1, 0]), "28 of its 99"),
    ],
    ids=range(6),
)
def test_what_is_no_whole_plan_is_refused(tmp_path, content, words):
    with pytest.raises(RecipeError, match=words):
        opened(tmp_path, content)
