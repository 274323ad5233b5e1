"""Text from JSON Lines and Parquet."""

import json

import pytest

import qregistry as qr
from chatting import word_tokenizer
from qregistry.calibration import datasets
from qregistry.calibration.text import read_text, read_texts, tokenize

CHAT = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6", "name": "bot"}]
ROWS = [
    {"text": "é\u2028one", "messages": None},
    {"text": None, "messages": None},
    {"text": "", "messages": []},
    {"text": None, "messages": CHAT},
    {"text": "2020-01-01", "messages": None},
]
EXPECTED = "é\u2028one\n\nuser w5 assistant w6 assistant\n\n2020-01-01"


def write_parquet(path, rows):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    parquet.write_table(arrow.Table.from_pylist(rows), path, row_group_size=2)
    return path


def test_json_lines_as_windows_saves_them(tmp_path):
    ids = [1, "two", None, [4], {}]
    rows = [row | {"id": id} for row, id in zip(ROWS, ids, strict=True)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    path = tmp_path / "my data.JSONL"
    path.write_bytes(("\r\n \r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"))
    assert read_texts([str(path)], word_tokenizer()) == [EXPECTED]


def test_a_json_array(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(ROWS, indent=2))
    assert read_text(tmp_path / "data.json", word_tokenizer()) == EXPECTED


def test_parquet(tmp_path):
    path = write_parquet(tmp_path / "data.parquet", ROWS)
    tokenizer = word_tokenizer()
    assert read_text(path, tokenizer) == EXPECTED
    tokenizer.chat_template = "{% for m in messages %}{{ m.name is defined }} {% endfor %}"
    assert "False True" in read_text(path, tokenizer)


@pytest.mark.parametrize("name", ["data.jsonl", "data.json", "data.parquet"])
def test_a_large_data_set_gives_rows_from_all_over_it(name, tmp_path, monkeypatch):
    rows = [{"text": f"{number:0100}"} for number in range(1000)]
    (tmp_path / "data.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "data.json").write_text(json.dumps(rows, indent=0))
    write_parquet(tmp_path / "data.parquet", rows)
    monkeypatch.setattr(datasets, "MOST_BYTES", 12_000)
    numbers = list(map(int, read_text(tmp_path / name).split()))
    assert 80 <= len(numbers) <= 120 and numbers == list(range(0, 1000, numbers[1]))


def test_half_an_emoji_can_be_tokenized(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "w5 \\ud83d w6"}')
    assert tokenize(read_text(tmp_path / "data.jsonl"), word_tokenizer()).tolist() == [5, 3, 6]


def test_a_text_begins_once():
    tokenizer = word_tokenizer()
    tokenizer.bos_token = "w9"
    tokenizer.add_bos_token = True
    assert tokenize("w9 w5", tokenizer).tolist() == tokenize("w5", tokenizer).tolist() == [9, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a", "id": 1}', "no column named text or messages, only prompt, id"),
        ('{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        ('[\n{"text": "a"},\n', "line 3 is not JSON"),
        ('"a"', "line 1: a row such as"),
        ('{"text": ["a"]}', "line 1: its text is not a string"),
        ('{"text": null}', "none of its rows"),
        ("", "none of its rows"),
        ('{"messages": [{"from": "human"}]}', "line 1: messages must be a list"),
        ('{"messages": [{"role": "robot"}]}', "template refuses these messages: no robots"),
    ],
)
def test_faults_of_json_lines_are_named(content, message, tmp_path):
    (tmp_path / "data.jsonl").write_text(content)
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('no robots') }}"
    with pytest.raises(qr.QuantizationError, match=f"data.jsonl: .*{message}"):
        read_text(tmp_path / "data.jsonl", tokenizer)


def test_faults_of_parquet_are_named(tmp_path):
    path = write_parquet(tmp_path / "data.parquet", [{"prompt": "a"}])
    with pytest.raises(qr.QuantizationError, match="no column named text or messages, only prompt"):
        read_text(path)
    with pytest.raises(qr.QuantizationError, match="row 4: .* no chat template"):
        read_text(write_parquet(path, ROWS))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(qr.QuantizationError, match="data.parquet: cannot be read as Parquet"):
        read_text(path)
    with pytest.raises(qr.QuantizationError, match="No such file"):
        read_text(tmp_path / "absent.parquet")
