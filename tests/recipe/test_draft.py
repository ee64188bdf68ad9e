from hypothesis import given
from hypothesis import strategies as st

from trtbuild.recipe.yaml.document import parse_value
from trtbuild.recipe.yaml.draft import Draft

TRICKY = ["no", "Null", "1e3", "089", "a: b", "#", "<<", "a\nb: 1", "a\xa0b", "\u201cq\u201d", "\t"]
NAMES = st.sampled_from(TRICKY) | st.text(min_size=1)


@given(NAMES, NAMES)
def test_names_and_comments_stay_text(name, comment):
    values = {"inputs": {name: {"shape": [name, 3]}}, "profiles": [{name: [1, 2, 3]}, {name: 4}]}
    draft = Draft(values, {"inputs": comment}, {comment: [name]}, [comment])
    assert parse_value(draft.text(), "draft") == values
