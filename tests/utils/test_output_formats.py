"""Printed rows in each output format."""

import json

from graphsage_dist.utils.output import print_rows


def test_formulas_and_control_characters_are_escaped_for_each_format(capsys):
    rows = [["=1+1", -2.5], ["-7", None], ["a\rb\x1b[2J", [1]]]
    print_rows(["id", "x"], rows, "csv")
    assert capsys.readouterr().out == 'id,x\n\'=1+1,-2.5\n-7,\n"a\rb\x1b[2J",[1]\n'
    print_rows(["id", "x"], rows, "table")
    assert r"a\rb\x1b[2J" in capsys.readouterr().out
    print_rows(["id", "x"], rows, "json")
    assert json.loads(capsys.readouterr().out)[0] == {"id": "=1+1", "x": -2.5}
