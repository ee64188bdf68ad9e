import pytest

from trtbuild.data import files
from trtbuild.errors import RecipeError


def found(folder):
    return [each.relative_to(folder).as_posix() for each in files.of("arrays", folder, ())]


@pytest.fixture
def samples(tmp_path):
    for name in ("samples/a.npy", "samples/.old/b.npy", "store/c.npy", "unrelated.npy"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path / "samples"


def test_linked_folders_are_followed_once(samples):
    (samples / "linked").symlink_to("../store")
    (samples / "twice").symlink_to("../store")
    assert found(samples) == ["a.npy", "linked/c.npy"]


def test_a_loop_of_links_ends(samples):
    (samples / "linked").symlink_to("../store")
    (samples / "linked/back").symlink_to("../samples")
    (samples / "self").symlink_to(".")
    (samples / "up").symlink_to("..")
    assert found(samples) == ["a.npy", "linked/c.npy"]


def test_a_link_to_a_missing_folder_is_named(samples):
    (samples / "night").symlink_to("../unmounted")
    with pytest.raises(RecipeError, match=r"night is a link to \.\./unmounted, which does not"):
        found(samples)
