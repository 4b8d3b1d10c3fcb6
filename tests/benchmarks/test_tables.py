"""The benchmarks' CSV output, and the tables in docs/data."""

import csv
from importlib import import_module

import pytest

from benchmarks import public_functions
from benchmarks.common.tables import DATA_DIRECTORY, Table, create_table_parser

TABLE = Table("times", ["Lengths", "Time (µs)"], label_widths=[14])
BENCHMARKS = (
    *("cpu_speed", "public_functions", "gdpa_counts", "ladder_counts", "mask_counts"),
    *("modelled_speed", "serving_speed", "tuning_gap", "workload_speed"),
)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_rows_are_printed_and_written(tmp_path, capfd):
    TABLE.report_rows(iter([["1,500 to 4,500", "12"]]), tmp_path / "data")
    assert read_rows(tmp_path / "data" / "times.csv") == [TABLE.columns, ["1,500 to 4,500", "12"]]
    assert capfd.readouterr().out.endswith("| 1,500 to 4,500 |        12 |\n")


def test_row_of_the_wrong_length_leaves_the_file_unchanged(tmp_path):
    TABLE.report_rows([["short", "1"]], tmp_path)
    with pytest.raises(ValueError, match="zip"):
        TABLE.report_rows([["short", "2"], ["long"]], tmp_path)
    assert read_rows(tmp_path / "times.csv")[1:] == [["short", "1"]]


def test_csv_is_written_only_on_request():
    parser = create_table_parser(None)
    assert parser.parse_args([]).csv_directory is None
    assert parser.parse_args(["--csv"]).csv_directory == DATA_DIRECTORY


def test_partial_run_cannot_replace_a_full_table(capfd):
    with pytest.raises(SystemExit):
        public_functions.main(["jagged_sum", "--csv"])
    assert "run every case" in capfd.readouterr().err


def test_each_committed_file_has_the_columns_of_its_benchmark():
    columns_by_name = {
        value.name: list(value.columns)
        for name in BENCHMARKS
        for value in vars(import_module(f"benchmarks.{name}")).values()
        if isinstance(value, Table)
    }
    paths = list(DATA_DIRECTORY.glob("[ct]pu-*.csv"))
    assert paths
    for path in paths:
        header, *rows = read_rows(path)
        assert header == columns_by_name[path.stem]
        assert {len(row) for row in rows} == {len(header)}
