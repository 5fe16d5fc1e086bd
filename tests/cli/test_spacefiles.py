import pytest

import grugkit as gk
from grugkit.cli.spacefiles import parse_setting, parse_space


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.json", '{"num_beams": [1, 2], "top_p": [0.9]}'),
        ("s.txt", "// mine\r\n{\r\n\t\"Num_Beams\": [1, 2,], // two\r\n\t'top_p': [0.9],\r\n}"),
        ("s.YML", "# mine\nnum_beams:\n  - 1\n  - 2\ntop-p: [0.9]\n"),
        ("s.toml", "num_beams = [1, 2]\ntop_p = [0.9]\n"),
        ("s.toml", "[[grid]]\nnum_beams = [1, 2]\ntop_p = [0.9]\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_space_files(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert parse_space(name) == [{"num_beams": [1, 2], "top_p": [0.9]}]


def test_none_switches_off_unless_it_is_quoted():
    assert parse_space("{'top_k': [null], 'stop_strings': ['None']}") == [{"top_k": [None], "stop_strings": ["None"]}]


def test_spaces_on_the_command_line(tmp_path):
    assert parse_space("num_beams=1, 2 temperature=0.2..0.9") == [
        {"num_beams": ["1", "2"], "temperature": gk.Range(0.2, 0.9)}
    ]
    assert parse_setting("top_k=5,do_sample=true") == {"top_k": "5", "do_sample": "true"}
    for text, message in [
        ("top_k=1 top_k=2", "twice"),
        ('{"top_k": [1], "top_k": [2]}', "Duplicate key"),
        ('{"top_k": [1,\n}', "line 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_space(text)
    with pytest.raises(FileNotFoundError, match="neither a file nor a grid"):
        parse_space("missing.json")
