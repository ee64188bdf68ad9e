"""`data.text`: files as people save them, and the inputs that their tokens go to."""

import csv
import io
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support import graphs
from support.project import statuses
from trtbuild.data import text_files
from trtbuild.data.readers import Reader
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.media import Text
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec

TEXTS = [["the cat, fed"], ["un café"]]
TABLE = 'id,sentence,label\n1,"the cat, fed",1\n2,un café,0\n'
WORDS = "[PAD] [UNK] the cat sat".split()
PROFILES = [{"batch": [1, 2, 4], "sequence": [1, 8, 16]}]


def texts_of(folder, name, content, **keys):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [texts for _, texts in text_files.samples(Text(text=path, **keys), ("data",))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.CSV", "\ufeff" + TABLE.replace("\n", "\r\n")),
        ("a.csv", TABLE.replace("\n", "\r").encode("utf-16")),
        ("a.csv", "Sentence,,\n\n" + TABLE + ",,\n  \n"),
        ("a.csv", "sep=;\nid; Sentence ;label;\n1;the cat, fed;1;\n2;un cafe\u0301;0;\n3;;1;"),
        ("a.csv", 'sentence\nthe cat, fed\n"un café"\n'),
        ("a.tsv", 'sentence\tlabel\n"the cat, fed"\t1\nun café\t0\n'),
        ("a.txt", "label|sentence\n1|the cat, fed\n0|un café\n"),
        ("a.jsonl", '{"sentence": "the cat, fed"}\n\n{"id": 2, "sentence": "un caf\\u00e9"}'),
        ("a.json", '{"sentence": "the cat, fed"}\n{"sentence": null}\n{"sentence": "un café"}\n'),
    ],
)
def test_a_column_reads_the_same_however_it_is_saved(tmp_path, name, content):
    assert texts_of(tmp_path, name, content, column="sentence") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", 'why?\t"So" he said\n', ()),
        ("a.tsv", 'a\tq\tlabel\n"So" he said\twhy?\t1\n', ["q", "a"]),
        ("a.tsv", '7\twhy?\t"So" he said\n', [2, 3]),
        ("a.jsonl", '{"q": "why?", "a": {"en": "\\"So\\" he said"}}', ["q", "a.en"]),
    ],
)
def test_two_columns_are_a_pair(tmp_path, name, content, column):
    assert texts_of(tmp_path, name, content, column=column) == [["why?", '"So" he said']]


@given(
    st.lists(st.text('ab,;|"\n\t é', min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;|"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, texts, separator):
    csv.writer(content := io.StringIO(), delimiter=separator).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    found = texts_of(tmp_path_factory.mktemp("table"), "a.csv", content.getvalue(), column="text")
    assert found == [[text] for text in texts]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", TABLE),
        ("a.csv", "Exported today\n" + TABLE),
        ("a.tsv", "sentence\tlabel\nthe cat, fed\t1\nun café\t0\n"),
        ("a.txt", "the cat, fed\t1\nun café\t0\n"),
        ("a.txt", "1\tthe cat, fed\tx\n2\tun café\ty\n"),
        ("a.jsonl", "\n".join(json.dumps({"id": "x", "body": text}) for (text,) in TEXTS)),
    ],
)
def test_a_table_is_refused_with_the_line_that_reads_it(tmp_path, name, content):
    with pytest.raises(RecipeError, match=name) as caught:
        texts_of(tmp_path, name, content)
    pasted = yaml.safe_load(re.search(r"column: .*", caught.value.fix)[0])
    assert texts_of(tmp_path, name, content, **pasted) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id,body\n1,the cat\n", "has no column `sentence`"),
        ("a.tsv", 'id\t"sentence\n1\tthe cat\n', "has no column `sentence`"),
        pytest.param("a.csv", "\n" * 100 + "sentence\na cat\n", "are empty", id="a late table"),
        ("a.csv", "sentence,Sentence\na,b\n", "2 columns named"),
        ("a.csv", "id,sentence\n1,a\n2,the cat, fed\n", "line 3 of .* has 3 cell"),
        ("a.csv", 'id,sentence\n1,"open\n2,b\n', "line 2 of .* is not valid CSV"),
        ("a.csv", TABLE.encode("cp1252"), "line 3 of .* is not UTF-8"),
        ("a.jsonl", '{"sentence": "a"}\n{"body": "b"}', "line 2 of .* has no column"),
        ("a.jsonl", '{"sentence": [1]}', "is not text"),
        ("a.json", '[\n{"sentence": "a"}\n]', "line 1 of .* is not a whole JSON object"),
        ("a.parquet", "PAR1", "is not a text file"),
    ],
)
def test_a_faulty_table_is_named(tmp_path, name, content, words):
    with pytest.raises(RecipeError, match=words):
        texts_of(tmp_path, name, content, column="sentence")


@pytest.mark.parametrize("content", ["", "\n", ",,,\n,,,\n", '""\n'])
def test_a_table_of_empty_cells_holds_no_text(tmp_path, content):
    assert texts_of(tmp_path, "a.csv", content, column=1) == []


@pytest.fixture
def data(project):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    project.write("lines.txt", "the cat\tsat\n")
    return {"text": "lines.txt", "tokenizer": "./tokenizer.json"}


def fed(data, **inputs):
    specs = [
        TensorSpec(name=name, dtype="int32", shape=shape, kind=kind)
        for name, (shape, kind) in inputs.items()
    ]
    profile = {"batch": Span(min=1, opt=1, max=2), "tokens": Span(min=4, opt=4, max=8)}
    ((_, arrays),) = Reader(specs, [profile], ("data",)).read(Text(**data))
    return {name: values.tolist() for name, values in arrays.items()}


def test_inputs_are_fed_by_their_kind_whatever_their_names_and_order(data):
    rows = ("batch", "tokens")
    assert fed(
        data,
        segment_ids=(rows, None),
        attention_mask=(("batch", 1, 1, "tokens"), "padding"),
        words=(rows, "indices"),
        sizes=(("batch",), "lengths"),
    ) == {
        "segment_ids": [0, 0, 1, 0],
        "attention_mask": [[[0, 0, 0, 1]]],
        "words": [2, 3, 4, 0],
        "sizes": 3,
    }


def test_a_model_may_take_the_sequence_first(data):
    found = fed(data, words=(("tokens", "batch"), None), valid=(("batch", "tokens"), "mask"))
    assert found == {"words": [[2], [3], [4], [0]], "valid": [1, 1, 1, 0]}


def embedder(project, data, rows):
    text = "(int64[batch, sequence] ids) => (float[batch, sequence, 8] y) { y = Gather(w, ids) }"
    model = graphs.model(text, w=graphs.normal(rows, 8))
    return project.onnx_recipe(model, profiles=PROFILES, data=data)


def test_an_onnx_file_is_checked_on_text(project, data):
    manifest = project.result("export", embedder(project, data, len(WORDS)))
    assert statuses(manifest)["passes"] == "passed"


def test_another_models_tokenizer_is_named(project, data):
    error = project.error("export", embedder(project, data, len(WORDS) - 1), exits=2)
    assert "token id 4" in error and "tokenizer" in error


def test_a_model_in_the_users_own_python_is_checked_on_text(project, data):
    model = {"torch": "torch.nn:Embedding", "args": {"num_embeddings": 5, "embedding_dim": 4}}
    inputs = {"input": {"shape": ["batch", "sequence"], "dtype": "int64"}}
    path = project.recipe(model=model, inputs=inputs, profiles=PROFILES, data=data)
    assert statuses(project.result("export", path))["export"] == "passed"
