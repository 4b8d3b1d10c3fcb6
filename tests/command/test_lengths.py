"""Parsing of the file formats that hold sequence lengths."""

import csv
import io
import random
import re

import numpy as np
import pytest

from helion_pallas.command.lengths import read_lengths

LENGTHS = [37, 0, 1410]


def read_contents(tmp_path, contents, column=None):
    path = tmp_path / "lengths.csv"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_lengths(path, column)


@pytest.mark.parametrize(
    "contents",
    [
        "37\n0\n1410",
        "\n 37\r\n0 \r\n\r\n1410\r\n",
        "37\r0\r1410\r",
        "37 0  1410\n",
        "37, 0, 1410,\n",
        "[37, 0, 1410]\n",
        "[  37    0\n 1410]",
        "tensor([  37,    0, 1410], dtype=torch.int32)",
        "# lengths, from 2 days\n3.700000000000000000e+01\n0.0e+00\n1.410000000000000000e+03\n",
        "sequence length\n37.0\n0.0\n1410.0\n",
        ",0\n0,37\n1,0\n2,1410\n",
        ",tokens\n0,37\n1,0\n2,1410\n",
        'Traffic, by user\n\nid,name,seq_len\n1,"Bo, Jr",37\n2,Al,0\n,,\n3,Cy,"1,410"\n',
        "sep=;\nid;Length\n1;37,0\n2;0,0\n3;1 410\n",
        "user,length,note\na,37,new\nb,0\nuser,length,note\nc,1410,\n",
        "37\n0\n1410\n".encode("utf-8-sig"),
        "user\tlength\r\nZoë\t37\r\nb\t0\r\nc\t1410\r\n".encode("utf-16"),
        "Länge\n37\n0\n1410\n".encode("cp1252"),
        "prompt,length\n#include x,37\n# Title,0\nhi,1410\n",
        "#include x,37\n# Title,0\nhi,1410\n",
        "# batch 2\n37\n# 5 was dropped\n0\n1410\n",
        "# batch, 2\n37, 0, 1410\n# end\n",
        "# batch 2\n[37, 0, 1410]\n",
        "37,0,1410\n",
        '\ufeffprompt,tokens\r\n"a, 1\r\n\r\n# b, 2",37\r\n"""c""",0\r\nd\u2028e,1410\r\n\r\n',
        "Sequence lengths,\nuser,tokens\na,37\nb,0\nc,1410\n,\n",
        "Traffic\nsource: logs\nlength\n37\n0\n1410\n",
        "Traffic\n\ntokens\n37\n0\n1410\n",
        "Traffic\na,37\nb,0\nc,1410\n",
        "# source: logs\ntokens_v2\n37\n0\n1410\n",
        'length\n"37"\n"0"\n"1,410"\n\n',
        pytest.param(f"prompt,length\n{'x' * 200_000},37\nb,0\nc,1410\n", id="long prompt"),
    ],
)
def test_each_file_format_gives_the_same_lengths(tmp_path, contents):
    assert read_contents(tmp_path, contents) == LENGTHS


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_any_text_that_the_csv_module_writes_is_read_back(tmp_path, delimiter):
    rng = random.Random(0)
    fragments = [
        "#",
        "# ",
        "12",
        "1,200",
        "word",
        " ",
        ",",
        ";",
        "\t",
        "|",
        '"',
        "\n",
        "\r\n",
        "[1]",
    ]
    for _ in range(100):
        lengths = [rng.randint(1, 5000) for _ in range(rng.randint(1, 6))]
        stream = io.StringIO()
        writer = csv.writer(stream, delimiter=delimiter)
        writer.writerow(["prompt", "length"])
        for length in lengths:
            writer.writerow(["".join(rng.choices(fragments, k=rng.randint(0, 6))), length])
        assert read_contents(tmp_path, stream.getvalue()) == lengths, stream.getvalue()


def test_a_column_is_chosen_by_name_or_number(tmp_path):
    table = "queries,keys\n1,37\n2,0\n3,1410\n"
    assert read_contents(tmp_path, table, "Keys") == read_contents(tmp_path, table, "2") == LENGTHS
    assert read_contents(tmp_path, "queries,keys\n1,37\n", "keys") == [37]
    for column in (None, "values", "3", "0"):
        with pytest.raises(ValueError, match=r"lengths\.csv:queries' or '.*lengths\.csv:keys'"):
            read_contents(tmp_path, table, column)


def test_a_column_whose_name_looks_like_a_number_is_read_when_named(tmp_path):
    with pytest.raises(ValueError, match="line 1: 'p50' is not a length"):
        read_contents(tmp_path, "p50\n37\n0\n1410\n")
    assert read_contents(tmp_path, "p50\n37\n0\n1410\n", "p50") == LENGTHS


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no numbers"),
        ("length\n", "no numbers"),
        ("-5\n3\n", "line 1: '-5' is not a length"),
        ("length\n#N/A\n3\n", "line 2: '#N/A' is not a length"),
        ("3\n2.5\n", "line 2: '2.5' is not a length"),
        ("3\n1.410\n", "line 2: '1.410' is not a length"),
        ("3\n1.000\n", "line 2: '1.000' may be 1 or 1000"),
        ("3\n1,410\n", "line 2 has 2 values"),
        ("1,410\n3\n", "line 2 has 1 values"),
        ("user,length\na,3\nb,\n", "line 3: '' is not a length"),
        ("user,length\na,3\nb,4\nTotal,7\n", "line 4 sums up other lines"),
        ("q_len,kv_len\n1,2\n3,4\n", "several columns"),
        ("[  1   2 ...  9]", "'...' is not a length"),
        ('length\n120\n""\n37\n', "line 3: '' is not a length"),
        ('length\n120\n""\n', "line 3: '' is not a length"),
        ('120\n""\n37\n', """line 2: '""' is not a length"""),
        ('""\n120\n37\n', "line 1: '' is not a length"),
        ("length\n120\n\n37\n", "line 3: '' is not a length"),
        ("3\n#N/A\n4\n", "line 2: '#N/A' is not a length"),
        ("#N/A\n3\n", "line 1: '#N/A' is not a length"),
        ("nan\n3\n", "line 1: 'nan' is not a length"),
        ("12O\n37\n512\n", "line 1: '12O' is not a length"),
        ("l20\n37\n512\n", "line 1: 'l20' is not a length"),
        ("l20\n\n37\n", "line 1: 'l20' is not a length"),
        ("length\n12O\n37\n", "line 2: '12O' is not a length"),
        ("a,12O\nb,37\n", "line 1: '12O' is not a length"),
        ("a,\nb,37\n", "line 1: '' is not a length"),
        ("user,tokens\na,unknown\nb,37\n", "line 2: 'unknown' is not a length"),
        ("id,tokens\n1,12O\n2,37\n", "line 2 has several columns"),
        ("length\n1,200\n", "line 2 has several columns"),
        ("length\n1,200\n37\n", "line 3 has 1 values"),
        ("length\n37\n1,200\n", "line 3 has 2 values"),
        ("id,length,note\n1,1,200,\n", "line 2 has several columns"),
        ("1,200\n", "line 1: '1,200' may be one length or several"),
        ("1,200, 37\n", "line 1: '1,200' may be one length or several"),
        ("1,048,576\n", "line 1: '1,048' may be one length or several"),
        ("37,,5\n", "entry 1: '' is not a length"),
        ('prompt,length\na,3\n"b,4\nc,5\n', "line 3 has an unmatched quote"),
        ("0\n0\n", "must add up to between 1 and"),
        ("3000000000\n", "must add up to between 1 and"),
    ],
)
def test_an_invalid_or_ambiguous_file_is_rejected_at_its_line(tmp_path, contents, message):
    with pytest.raises(ValueError, match=rf"lengths\.csv: .*{re.escape(message)}"):
        read_contents(tmp_path, contents)


@pytest.mark.parametrize("dtype", ["int32", ">i8", "uint16", "float32"])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_an_array_may_have_any_numeric_type(tmp_path, dtype, shape):
    np.save(tmp_path / "a.npy", np.array(LENGTHS, dtype).reshape(shape))
    assert read_lengths(tmp_path / "a.npy") == LENGTHS


def test_an_invalid_array_is_rejected_and_never_unpickled(tmp_path):
    path = tmp_path / "a.npy"
    for array, message in [
        (np.array([1, None]), "allow_pickle"),
        (np.ones((2, 2, 2)), "vector of lengths"),
        (np.ones((2, 2)), r"a\.npy:1' or '.*a\.npy:2'"),
        (np.array([1, np.nan]), "entry 1: 'nan'"),
    ]:
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            read_lengths(path)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"a\.npy: "):
        read_lengths(path)
