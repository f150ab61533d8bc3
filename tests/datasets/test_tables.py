"""CSV and Parquet files, read as a data set. `test_tables_in_runs.py` trains on them."""

import logging
import re
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pytest

from rltrain.datasets.roles import Roles
from rltrain.datasets.sources import locate_source, matching_files
from rltrain.datasets.table import ReadRules
from rltrain.datasets.table_file import open_engine
from rltrain.datasets.tabular import TabularDataSet
from rltrain.system import resources
from rltrain.utils.errors import SettingError

HEADER = "time,level,flow,valve,profit"
START = datetime(2025, 3, 12, 23, 0)


def lines(minutes=(*range(0, 120, 10), 200, 210, 220), date="%Y-%m-%d %H:%M:%S", start=START):
    """Row i has a level of 1200.5 + i. Its flow has three decimals, which alone could be thousands."""
    return [
        f"{start + timedelta(minutes=minute):{date}},{1200.5 + i},{1.125 + i},0.{i % 7}5,{-i / 4}"
        for i, minute in enumerate(minutes)
    ]


def table(rows=None, header=HEADER):
    return "\n".join([header, *(lines() if rows is None else rows)]) + "\n"


def german(text):
    return text.replace(",", ";").replace(".", ",")


def with_cell(row, column, text):
    rows = [line.split(",") for line in lines()]
    rows[row][column] = text
    return table(map(",".join, rows))


@pytest.fixture
def load(caplog, monkeypatch):
    """Gives each transition as numbers, the rows that those lead from and to, and the account."""
    monkeypatch.setattr(logging.getLogger("rltrain"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("rltrain"), "propagate", False)
    caplog.set_level(logging.INFO, "rltrain")

    def run(content=None, source="plant.csv", **named):
        if content is not None:
            Path(source).write_bytes(content if isinstance(content, bytes) else content.encode())
        roles = {"observations": ["level", "flow"], "actions": ["valve"], "reward": "profit", "time": "time"} | named
        data = TabularDataSet(matching_files(locate_source(source)), Roles(**roles), ReadRules(), None)
        caplog.clear()
        data.report()
        (chunk,) = data.chunks()
        parts = chunk.observations, chunk.next_observations, chunk.actions, chunk.rewards
        steps = np.column_stack([*parts, chunk.terminated, chunk.truncated])
        return steps.tolist(), (steps[:, [0, 2]] - 1200.5).tolist(), caplog.text

    return run


def pairs(*episodes):
    return [[row, row + 1] for first, last in episodes for row in range(first, last)]


def test_a_gap_ends_an_episode_and_the_account_says_so(load):
    steps, rows, said = load(table())
    assert rows == pairs((0, 11), (12, 14))
    assert steps[10] == [1210.5, 11.125, 1211.5, 12.125, np.float32(0.35), -2.5, 0, 1]
    assert "Read 15 rows from plant.csv, and kept 15 in 2 episodes, with a time step of 600 s." in said
    assert re.search(r"level +1200.5 to 1214.5", said)
    assert "Ended 1 episode at a gap in time, first after data row 12 of plant.csv." in said


SAVED = {
    "decimal commas below a title": "Plant 3, north\n\n" + german(table()),
    "quotes": "".join('"' + line.replace(";", '";"') + '"\n' for line in german(table()).splitlines()),
    "thousands": german(table()).replace(";12", ";1.2").replace(";1.2,125", ";12,125"),
    "tabs, a BOM and CRLF": "\ufeff" + table().replace(",", "\t").replace("\n", "\r\n"),
    "a title padded by Excel, units, and totals": "Plant,,,,\n,,,,\n"
    + table([",m3,m3/h,%,EUR", *lines(), "Total,1,2,3,4"]),
    "empty rows and a footer": table([*lines()[:3], "", ",,,,", "  ", *lines()[3:], "End of report"]),
    "other names": table(header='TIME , Level,"FLOW",val_ve,Pro fit'),
    "newest first": table(lines()[::-1]),
    "no order": table(lines()[i * 7 % 15] for i in range(15)),
    "two exports that overlap": table([*lines()[:8], HEADER, *lines()[5:]]),
    "a note that is often left out, or has two lines": table(
        [line + (',"pump off,\nsee log"', ",ok", "")[i % 3] for i, line in enumerate(lines())], HEADER + ",note"
    ),
    "a last line that is cut off": table([*lines(), "2025-03-13 02:50:00,1215.5,16.1"]),
    **{
        date: table(lines(date=date))
        for date in (
            "%d.%m.%Y %H:%M",
            "%d/%m/%y %H:%M",
            "%m/%d/%Y %I:%M:%S %p",
            "%d-%b-%y %H:%M:%S.000",
            "%Y-%m-%dT%H:%MZ",
            "%Y%m%d %I:%M%p",
            '"%A, %B %d, %Y %H:%M"',
        )
    },
    "an offset that changes": table(
        [line.replace(",", " +02:00,", 1) for line in lines()[:4]] + lines(start=START - timedelta(hours=2))[4:]
    ),
    "serial dates": table(
        f"{45728 + m / 1440:.6f}{line[19:]}"
        for m, line in zip((*range(0, 120, 10), 200, 210, 220), lines(), strict=True)
    ),
}


def test_a_file_as_people_save_it_gives_the_same_steps(load):
    clean = load(table())[0]
    assert [name for name, text in SAVED.items() if load(text)[0] != clean] == []
    Path("plant.csv").write_text(table())
    duckdb.connect().execute("COPY (SELECT * REPLACE (valve::FLOAT AS valve) FROM 'plant.csv') TO 'plant.parquet'")
    assert load(source="plant.parquet")[0] == clean


def test_a_glob_joins_its_files_by_time_and_one_settles_the_order_of_anothers_dates(load):
    Path("b.csv").write_text(german(table(lines(date="%d/%m/%Y %H:%M")[:6])))
    Path("a.csv").write_text(table(lines(date="%d/%m/%Y %H:%M")[:5:-1]))
    Path("c.csv").write_text(table(["No data,for,this,month,"]))
    assert load(source="[abc].csv")[0] == load(table())[0]
    Path("c.csv").unlink()
    assert load(source="?.csv", time=None)[1] == [[row, row - 1] for row in range(14, 6, -1)] + pairs((0, 5))


@pytest.mark.parametrize(("column", "text"), [(1, ""), (2, "Bad"), (3, "-32768"), (4, "#DIV/0!"), (2, "0 (stale)")])
def test_no_transition_spans_a_missing_reading(load, column, text):
    _, rows, said = load(with_cell(4, column, text), missing=[-32768, "0 (stale)"])
    assert rows == pairs((0, 3), (5, 11), (12, 14))
    assert f"Dropped 1 row with no reading of {HEADER.split(',')[column]}, first at data row 5" in said


def test_a_text_in_data_missing_may_look_like_a_number(load):
    _, rows, said = load(german(with_cell(4, 2, "-9.5")), missing=["-9,5"])
    assert rows == pairs((0, 3), (5, 11), (12, 14)) and "decimal commas, so 1,239 would be 1.239" in said


def with_thousands(levels, flow, separator, other=""):
    rows = (separator.join([str(i), level, flow, "1", "0", other]) for i, level in enumerate(levels))
    return table(rows, separator.join([*HEADER.split(","), "other"]))


@pytest.mark.parametrize(
    "content",
    [
        with_thousands(["1.200,5"] * 3, "1.239", ";"),
        with_thousands(["0"] * 300 + ["45,5"], "1.239", "\t"),
        with_thousands(["45"] * 3, "1.239", ";"),
        with_thousands(["45"] * 3, "1,239", "\t", other="3,12"),
        with_thousands(["45.5"] * 3, "1,239", "\t", other="3,12"),
        with_thousands(["45"] * 3, "1.239", "\t"),
        german(with_thousands(["45.5"] * 3, "1.239", ",")) + "3;45,5;987;1;0;",
        with_thousands(["45.5"] * 3, "1.239", ",") + "3,45.5,0,1,0,",
    ],
    ids=range(8),
)
def test_a_thousands_separator_is_never_taken_for_a_decimal_mark(load, content):
    with pytest.raises(SettingError, match=r"column 'flow', data row 1, which is ambiguous: it may be 1\.239 or 1239"):
        load(content)


@pytest.mark.parametrize("last", [["-999"], ["987", "1.25"], ["987.000"]])
def test_three_decimals_are_read_where_the_column_does_not_look_like_thousands(load, last):
    rows = [f"{i},1200.5,{flow},1,0" for i, flow in enumerate(["1.239"] * 2100 + last)]
    assert load(table(rows), missing=[-999])[0][0][1] == np.float32(1.239)


def test_repeated_times_and_a_clock_that_goes_back(load):
    _, rows, said = load(table(lines([*range(0, 90, 10), *range(30, 80, 10)])))
    assert rows == pairs((0, 8), (9, 13)) and "a clock that goes back, first after data row 9" in said
    _, rows, said = load(table(lines([0, 10, 20, 30, 30, 40, 50, 60])))
    assert rows == pairs((0, 2), (5, 7)) and "Dropped 2 rows with a repeated time" in said


def test_interleaved_units_are_separated_and_a_terminal_step_is_kept(load):
    rows = [f"{line},{'AB'[i % 2]},{i == 4}" for i, line in enumerate(lines([0, 0, 10, 10, 20, 20, 30, 30]))]
    steps, rows, _ = load(table(rows, HEADER + ",unit,trip"), episode="unit", terminal="trip")
    assert rows == [[0, 2], [2, 4], [4, 4], [1, 3], [3, 5], [5, 7]]
    assert [step[-2] for step in steps] == [0, 0, 1, 0, 0, 0]


def test_a_reward_function_gets_any_column_in_order_and_never_a_missing_value(load):
    Path("pay.py").write_text(
        "def of(t): return (t['Price'] > 0) * (t['mode'] == 'AUTO') * t['level']\ndef few(t): return t['level'][1:]"
    )
    rows = [f"{line},{-9999 if i == 4 else 2},AUTO" for i, line in enumerate(lines())]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        with pytest.raises(SettingError, match="Price is -9999 at data row 11"):
            load(table(rows[::-1], HEADER + ",price,mode"), reward="pay:of")
        steps, rows, said = load(reward="pay:of", missing=[-9999])
    assert re.search("for reward +Price +2 to 2", said)
    assert rows == pairs((0, 3), (5, 11), (12, 14)) and all(step[0] == step[5] for step in steps)
    with pytest.raises(SettingError, match="one reward for each of the 15 rows"):
        load(reward="pay:few")


@pytest.mark.parametrize(
    ("content", "named", "message"),
    [
        (
            re.sub(r",1(2\d\d)\.5", r',"1,\1"', table()),
            {},
            r"'1,200' in column 'level'.* ambiguous: it may be 1.2 or 1200",
        ),
        (german(table()).replace(",125", ".125"), {}, r"'1.125' in column 'flow'.* ambiguous"),
        (table(lines(range(0, 50, 10), "%d/%m/%Y %H:%M")), {}, "'12/03/2025'.* the day or the month .* YYYY-MM-DD"),
        (with_cell(8, 4, "(2.0)"), {}, r"'\(2.0\)' in column 'profit', data row 9, which is not a number"),
        (with_cell(8, 0, "13 Mar"), {}, "'13 Mar' in column 'time', data row 9, which is not a time"),
        (with_cell(8, 1, "1208,5"), {}, "more cells than the header.*2025-03-13 00:20:00"),
        (
            table([line + ("," + '"pump off' * (i in (2, 9))) for i, line in enumerate(lines())], HEADER + ",note"),
            {},
            "opens a quote.*2025-03-12 23:20:00",
        ),
        (table([*lines()[:8], "time,level,flow,profit,valve", *lines()[8:]]), {}, "second header orders"),
        (table(line[19 * (i % 2) :] for i, line in enumerate(lines())), {}, "Write the time in every row"),
        (table(lines(date="%y/%m/%d %H:%M")), {}, "'25/03/12 23:00' .* the year may come first"),
        (table(lines(date="%H:%M")), {}, "times of several days and no dates"),
        (
            table([*(line + "," for line in lines()), lines([230])[0] + ",1"], HEADER + ",trip"),
            {"terminal": "trip"},
            "of trip",
        ),
        (table(), {"time": None, "episode": "level"}, "no two .* 14 episodes at a change of episode"),
        (with_cell(8, 2, "-32768"), {}, r"flow is -32768 at data row 9 .* data.missing=\[-32768\]"),
        (table(header=HEADER + " €").encode("cp1252"), {}, "not UTF-8"),
        (table().encode("utf-16"), {}, "not UTF-8"),
        (table(lines([i // 3 for i in range(15)])), {}, "100% of the rows repeat the time"),
        (table(header="time,level,flow,valve,Level"), {"observations": ["LEVEL"], "reward": "flow"}, "2 columns named"),
        (table(), {"actions": ["vlave"]}, "data.actions: .* Did you mean 'valve'"),
        (
            german("Title\n" + table()),
            {"observations": [], "actions": [], "time": None},
            "are: time, level, flow, valve, profit",
        ),
        (table(), {"reward": None}, "data.reward: this agent needs rewards"),
        (table(), {"observations": ["Valve"]}, "also an action"),
        (table(), {"terminal": "flow"}, "flow is 1.125, and data.terminal must be 0 or 1"),
        (
            table(line + "x" for line in lines()).replace("-", "x").replace(",0.0x", ",x"),
            {"time": None},
            "15 rows with no reading of profit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_refusal_names_the_cause(load, content, named, message):
    with pytest.raises(SettingError, match=message):
        load(content, **named)


def test_a_table_that_cannot_fit_is_refused_before_its_rows_are_read(load, monkeypatch):
    monkeypatch.setattr(resources, "memory_limit", lambda: 1000)
    with pytest.raises(SettingError, match="about 16 rows of 3 columns would need"):
        load(with_cell(8, 4, "(2.0)"))


def test_paths_and_names_stay_text_and_no_extension_is_installed(load):
    name, folder = "a\"; DROP TABLE x; --'{0}", Path("it's [1]/level=5")
    folder.mkdir(parents=True)
    text = table(header=HEADER.replace("flow", '"' + name.replace('"', '""') + '"'))
    assert load(text, f"{folder}/*'.csv", observations=["level", name], missing=["')--{0}"])[0] == load(table())[0]
    with open_engine() as engine:
        query = "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
        assert engine.connection.execute(query).fetchall() == [(False, False)]
