from pathlib import Path

import pandas as pd


def test_the_command_reports_mistakes_before_loading(examples, capsys):
    from grugkit import cli

    pd.DataFrame(examples).to_csv("d.csv", index=False)
    Path("taken").mkdir()
    Path("taken/table.csv").write_text("mine")
    for arguments, message in [
        (["d.csv", "--space", "temprature=1"], "did you mean 'temperature'"),
        (["d.csv", "--metric", "rougel"], "did you mean 'rougeL'"),
        (["none.csv"], "neither a file"),
        (["d.csv", "--out", "taken"], "already holds table.csv"),
        (["d.csv"], "neither a folder nor a Hub id"),
    ]:
        assert cli.main(["sweep", "./no-model", "--out", "run", *arguments]) == 2
        assert message in capsys.readouterr().err
