from support.project import REPOSITORY
from trtbuild.passes.registry import PASSES
from trtbuild.targets.page import with_tables
from trtbuild.targets.table import FORMS


def test_the_page_shows_the_table():
    page = (REPOSITORY / "docs" / "targets.md").read_text(encoding="utf-8")
    assert page == with_tables(page), "run: python -m trtbuild.targets.page docs/targets.md"


def test_every_form_has_a_way_out():
    names = {each.name for each in PASSES}
    assert [
        row for row in FORMS.values() if not (row.in_fp32 or row.fix or row.fixed_by in names)
    ] == []
