from sitepilot.cli.tables import print_table


def test_print_table_aligns_wide_and_combining_characters(capsys):
    rows = [["解析", "7", "wide"], ["e\u0301", "10", "combining"], ["plain", "100", ""]]
    print_table(["NAME", "DONE", "NOTE"], rows, right_aligned=["DONE"])
    assert capsys.readouterr().out.splitlines() == [
        "NAME   DONE  NOTE",
        "解析      7  wide",
        "e\u0301        10  combining",
        "plain   100",
    ]
