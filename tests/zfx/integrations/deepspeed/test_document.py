import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zfx.integrations.deepspeed.document import ConfigError, load_document

CLEAN = {"a": {"url": "s3://b/#c /* d */,]", "list": [1, 5e8]}, "é": None}
MESSY = """// a "comment" with a brace {
{
  "a": { # another, with a quote "
    "url": "s3://b/#c /* d */,]", /* one of
    two lines */ "list":\u00a0[1, 5e8,],
  },
  "é": null, // last
}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "ds.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_document(tmp_path / "ds.json")

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_messy_file_reads_as_the_clean_one(load, encoding, line_end):
    assert load(MESSY.replace("\n", line_end).encode(encoding)) == CLEAN


def test_a_comment_in_another_encoding_is_harmless(load):
    assert load('{"a": 1} // réglé'.encode("cp1252")) == {"a": 1}


TEXT = st.text('/*#,]}{"\\\n \u00a0a', max_size=6)
JSON = st.recursive(st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@settings(max_examples=40)
@given(st.dictionaries(TEXT, JSON, max_size=3))
def test_strict_json_reads_as_python_reads_it(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "strict.json"
    path.write_text(json.dumps(data, indent=1, ensure_ascii=False), encoding="utf-8")
    assert load_document(str(path)) == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\r\n /* a\r\n b */ "x": 1 "y": 2}', "line 3, column 14"),
        ('{"x": True}', "line 1, column 7.*'True}'"),
        ('{"x": [1,,]}', "line 1, column 10"),
        ("{,}", "line 1, column 2"),
        ('{"x": 1}\n/* open', "line 2, column 1: Unclosed comment"),
        ('{"x": 1', "line 1, column 8.*at the end"),
        ("", "line 1, column 1"),
        ("[1]", "one JSON object"),
        ('{"a": {"b": 1, "b": 1}}', r"a\.b is given twice"),
        pytest.param("{}" + " " * 1_000_000, "over 1 MB", id="large"),
        pytest.param('{"a":' * 33 + "1" + "}" * 33, "nested over 32", id="deep"),
        pytest.param("[" * 900_000, "nested over 32", id="very deep"),
    ],
)
def test_a_bad_file_is_explained(load, content, message):
    with pytest.raises(ConfigError, match=rf"ds\.json.*{message}"):
        load(content)


def test_the_deepest_allowed_file_is_read(load):
    text = '{"a":' * 32 + "1" + "}" * 32
    assert load(text) == json.loads(text)


def test_a_missing_file_and_a_dict_that_holds_itself_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"can't read .*absent\.json"):
        load_document(tmp_path / "absent.json")
    loop = {}
    loop["loop"] = loop
    with pytest.raises(ConfigError, match="nested over 32"):
        load_document(loop)
