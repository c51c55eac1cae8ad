from ccl.tools import text

ROWS = [["site", "calls", "algorithm"], ["a_script_with_a_long_name.py:52", "45", "two_level"]]


def test_a_long_first_column_is_cut_to_fit_a_terminal(monkeypatch):
    monkeypatch.setattr(text, "terminal_columns", lambda: 40)
    assert text.table(ROWS, "<>").splitlines() == [
        "site                    calls  algorithm",
        "...h_a_long_name.py:52     45  two_level",
    ]


def test_a_pipe_gets_it_whole(monkeypatch):
    monkeypatch.setattr(text, "terminal_columns", lambda: None)
    assert ROWS[1][0] in text.table(ROWS, "<>")
