import pytest

from trtbuild.cache.store import Cache


@pytest.fixture
def redone(project, monkeypatch):
    """Runs a command, and returns the stages that were not taken from the cache."""
    made, make = [], Cache._make

    def spy(self, label, *rest):
        made.append(label.partition("-")[0])
        return make(self, label, *rest)

    def run(*options, command="build"):
        made.clear()
        project.run(command, "net.yaml", *options)
        return [stage for stage in made if stage in ("export", "graph", "plan")]

    monkeypatch.setattr(Cache, "_make", spy)
    return run
