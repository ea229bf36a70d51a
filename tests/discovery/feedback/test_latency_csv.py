"""The CSV of latencies, as people and spreadsheets save it."""

from dataclasses import replace

import pytest

from discovery.feedback.latency_csv import Row, read_sheet
from hostutil.errors import FusemineError

HEADER = "rule,device,fused_us,unfused_us,noise_pct\n"
CLEAN = HEADER + "abc1,local,1250.5,900,2.5\nabc2,local,12.3,20,\n"
ROWS = [
    Row(0, "abc1", "", "", "", "local", None, 1250.5, 900, 0.025),
    Row(0, "abc2", "", "", "", "local", None, 12.3, 20, None),
]


def read(tmp_path, text):
    (tmp_path / "l.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_sheet(tmp_path / "l.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        CLEAN.replace("1250.5", "1250\uff0e\uff15"),
        CLEAN.replace(",", " , ").replace("\n", " \n\n ,,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", ";").replace(".", ",").replace("12,3", "12,300"),
        '# Latencies; week 3\n\n# rule,"device: see the docs\n' + CLEAN + HEADER,
        CLEAN.replace(HEADER, 'RULE ID,"Device",Fused (µs),UnfusedUs,Noise %\n').replace("2.5", "±2.5 %"),
        "unfused_ns,fused_ms,device,rule,noise_pct\n9e5,1.2505,local,abc1,2.5\n20000,0.0123,local,abc2",
    ],
)
def test_every_spelling_reads_the_same(tmp_path, text):
    assert [replace(row, line=0) for row in read(tmp_path, text).rows] == ROWS


def test_other_columns_are_named_and_lines_are_the_file_s_own(tmp_path):
    sheet = read(tmp_path, '\nrule,remark,device,fused_s,unfused_s\na,"two\nlines",d,1,2\n\nb,,d,1,2\n')
    assert (sheet.unread, [row.line for row in sheet.rows]) == (("remark",), [3, 6])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "neither a Parquet file nor a CSV"),
        (HEADER, ":1: there are no rows"),
        ("rule,device,fused,unfused\na,d,1,2", ":1: the header has no column fused_us"),
        ("rule,device,fused_us,fused_ms,unfused_us\na,d,1,2,3", ":1: the header has two columns for fused"),
        ("rule,fused_us,unfused_us\na,1,2", ":1: the header has no column device"),
        (CLEAN + "a,d,fast,2,", ":4: fused_us is 'fast'"),
        (CLEAN + "a,d,0,2,", ":4: fused_us is '0'"),
        (CLEAN + "a,d,1,-2,", ":4: unfused_us is '-2'"),
        (CLEAN + "a,d,1,inf,", ":4: unfused_us is 'inf'"),
        (CLEAN + "a,d,1,2,much", ":4: noise_pct is 'much'"),
        (CLEAN + "a,d,1", ":4: its unfused time is missing"),
        (CLEAN + "a,,1,2", ":4: its device is missing"),
        (CLEAN + ",d,1,2", ":4: it names neither"),
        (CLEAN + "a,d,12,5,10,", ":4: it has 6 cells"),
        (CLEAN + 'a,d,"1,250.5",10,', ":4: fused_us is '1,250.5'.* between thousands"),
        (CLEAN + "a,d,1\xa0250,10,", ":4: fused_us is '1 250'.* between thousands"),
        (HEADER + 'a,d,"12,5",10,1\nb,d,1.250,900,1', ":3: .* may mark decimals or thousands"),
        (CLEAN + "#N/A,d,1,2,", ":4: it names neither"),
        ("Latencies\n" + CLEAN, ":1: this is not the header.* start it with #"),
        ("\nLatencies, week 3\n" + CLEAN, ":2: this is not the header.* start it with #"),
        ("sep=;\n" + CLEAN.replace(",", ";"), ":1: this is not the header.* delete the line"),
        (",,,\n", ":1: this is not the header"),
        (HEADER + 'a,d,"1,250",900,1', ":2: .* may mark decimals or thousands"),
        (HEADER + 'a,d,1,2,"1\nb,d,1,2,1\n', ":2: a quote is never closed"),
        ("node,device,fused_us,unfused_us\ny,d,1,2", ":2: a node needs its model"),
        ("rule,device,threads,fused_us,unfused_us\na,d,1.5,1,2", ":2: threads is '1.5'"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, text, complaint):
    with pytest.raises(FusemineError, match=rf"l\.csv.*({complaint})"):
        read(tmp_path, text)
