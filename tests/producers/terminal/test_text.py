import json
import math
import re

import pytest

from producers.terminal.text import columns, spell_json


def test_json_has_no_word_for_infinity_or_nan_and_text_that_spells_them_stays():
    data = {"NaN": [math.inf, -math.inf, math.nan], 'a \\"Infinity\\': "NaN"}
    assert json.loads(spell_json(data), parse_constant=pytest.fail) == data | {"NaN": [math.inf, -math.inf, None]}


def test_a_table_fits_its_width_and_shows_no_control_character():
    rows = [["a" * 60 + "-seed-1", "failed", "it \x1b[31mbroke\n" + "badly " * 20], ["b", "queued", "short"]]
    lines = list(columns(["job", "state", "note"], rows, 60))
    assert max(map(len, lines)) <= 60
    assert re.fullmatch(r"a+…a+-seed-1 +failed", lines[1])
    assert " ".join(lines).split().count("badly") == 20
    assert len(whole := list(columns(["job", "state", "note"], rows, None))) == 3
    assert whole[1].startswith(rows[0][0]) and "it broke badly" in whole[1]
