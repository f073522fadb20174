import json

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.corpus.decoding import TextFile
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats import json_values
from megatron_lite.data.corpus.records import BadRecord

scalars = st.none() | st.booleans() | st.floats(allow_nan=False) | st.text()
values = scalars | st.lists(scalars | st.dictionaries(st.text(), scalars, max_size=2), max_size=3)
records = st.lists(st.dictionaries(st.text(max_size=3), values, max_size=4), max_size=8)
chunks = st.integers(1, 400)


def read(text, chunk):
    content = text.encode()
    blocks = (content[start : start + chunk] for start in range(0, len(content), chunk))
    file = TextFile(blocks, "in.json", "utf-8", 10**6)
    return list(json_values.read_json(file, CorpusConfig(input=("-",))))


@given(records, st.sampled_from([None, 0, 2, "\t"]), st.booleans(), st.booleans(), chunks)
def test_any_layout_gives_each_record_and_its_line(records, indent, escaped, as_array, chunk):
    text, expected = "[" if as_array else "", []
    for number, record in enumerate(records):
        text += ("," if as_array else "\n") if number else ""
        expected.append((text.count("\n") + 1, record))
        text += json.dumps(record, indent=indent, ensure_ascii=escaped)
    assert read(text + "]" * as_array, chunk) == expected


@given(records.filter(len), st.sampled_from([None, 2]), st.data(), chunks)
def test_a_record_cut_anywhere_costs_only_itself(records, indent, data, chunk):
    lines = [json.dumps(record, indent=indent) for record in records]
    broken = data.draw(st.integers(0, len(lines) - 1))
    lines[broken] = lines[broken][: data.draw(st.integers(1, len(lines[broken]) - 1))]
    found = [
        None if isinstance(value, BadRecord) else value
        for _, value in read("\n".join(lines), chunk)
    ]
    assert found == [None if number == broken else r for number, r in enumerate(records)]
