import json

import pytest

from ccl.tools.text import duration
from support.tools import command

CLUSTER = ("predict", "--hosts", 4, "--ranks-per-host", 2)


@pytest.mark.parametrize("sizes", ["8,1K,32K,1M,32M,1G", ",".join(f"{n}G" for n in range(1, 13))])
def test_the_tables_fit_80_columns_and_hold_what_json_does(sizes):
    text = command(*CLUSTER, "--sizes", sizes).out
    assert max(map(len, text.splitlines())) <= 80
    _, *blocks, choices = text.split("\n\n")
    shown = {}
    for name, *words in (line.split() for block in blocks for line in block.splitlines()):
        shown.setdefault(name, []).extend(words)
    results = json.loads(command(*CLUSTER, "--sizes", sizes, "--json").out)["results"]
    assert shown.pop("bytes") == [str(result["bytes"]) for result in results]
    assert shown == {
        name: " ".join(duration(result["time_us"][name] / 1e6) for result in results).split()
        for name in results[0]["time_us"]
    }
    assert choices.split()[3::2] == [result["choice"] for result in results]
