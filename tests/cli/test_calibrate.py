"""`afterword calibrate`: input formats, errors and output."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from afterword.cli.app import app
from afterword.errors import AfterwordError

PUBLIC_LABELS_PATH = Path(__file__).parents[3] / "shared" / "data" / "calibration" / "pass_fail.jsonl"


@pytest.fixture
def run_calibrate(tmp_path):
    """Return a function that runs `calibrate` on a file of `text`, and returns its output, parsed if JSON."""

    def run_calibrate(text, *args, encoding="utf-8"):
        (path := tmp_path / "pairs").write_bytes(text.encode(encoding))
        command = ["calibrate", "--pairs", str(path), *args]
        output = CliRunner().invoke(app, command, catch_exceptions=False).stdout
        return json.loads(output) if "--json" in args else output

    return run_calibrate


def test_public_labels_give_their_known_agreement_and_kappa(run_calibrate):
    if not PUBLIC_LABELS_PATH.exists():
        pytest.skip("the calibration data is not beside this checkout")
    result = run_calibrate(PUBLIC_LABELS_PATH.read_text(), "--json")
    assert (round(result["agreement"], 4), round(result["kappa"], 4)) == (0.9195, 0.8219)


@pytest.mark.parametrize(
    ("text", "encoding", "args"),
    [
        ("judge,human\npass,pass\nPASS,Fail\nfail,\nfail,fail\n", "utf-8-sig", ()),
        ("Größe\r\n\r\nJudge; Human \r\nyes;1\r\nTRUE;0,0\r\n;;\r\nno;N/A\r\nno;0\r\n", "cp1252", ()),
        ('note\thuman\tjudge\n"a\nb"\t1\t1\n\t0\t1\n\t0\n\t0\t0', "utf-16", ()),
        ("judge,human\n4,1\n5,0\n,1\n1,0\n", "utf-8", ("--pass-mark", "4")),
        (
            '{"judge":true,"human":1}\n{"judge":"y","human":0}\n\n{"judge":0}\n{"judge":0,"human":false}',
            "utf-16",
            (),
        ),
    ],
)
def test_format_and_encoding_do_not_change_the_result(run_calibrate, text, encoding, args):
    result = run_calibrate(text, "--json", *args, encoding=encoding)
    assert (result["blank"], [*result["labels"].values()]) == (1, [1, 1, 0, 1])


@pytest.mark.parametrize(
    ("text", "args", "expected_message"),
    [
        ("judge,human\n1,1\n4,1", (), "line 3: '4' under judge is a score: give --pass-mark"),
        ("judge,human\n4,1\n2,1", ("--pass-mark", "4"), "every number under human is 1"),
        ("judge,human\npass,maybe", (), "line 2: 'maybe' under human"),
        ("judge,label\npass,pass", (), "the columns judge and human"),
        ("judge,human,Human\n1,1,0", (), "two columns are named human"),
        ("note,judge,human\nyes,no,1,1", (), "line 2 has more cells"),
        ('judge,human,note\n1,1,"a\n0,0,b', (), "unbalanced quote"),
        ("judge,human\n1,\n,1", (), "no row has a value for both"),
        ('{"judge":1,"human":1}\n{"judge"', (), "line 2 is not a JSON object"),
        ("judge,human\n1,1", ("--judge-pass-rate", "92"), "from 0 to 1"),
    ],
)
def test_ambiguous_input_is_rejected_with_its_cause(run_calibrate, text, args, expected_message):
    with pytest.raises(AfterwordError, match=expected_message):
        run_calibrate(text, *args)


def test_judge_pass_rate_reweights_the_total_and_each_subgroup(run_calibrate):
    text = (
        "slice,Judge version,judge,human\n" + "[a],v1,1,1\n" * 3 + "[a],v1,0,1\nb,v1,1,1\n" + "b,v1,0,0\n" * 3
    )
    result = run_calibrate(text, "--json", "--judge-pass-rate", "0.9")
    assert result["corrected_rate"] == pytest.approx(0.925)
    assert result["by_slice"]["b"]["corrected_rate"] == pytest.approx(0.75)
    assert result["by_judge_version"]["v1"].items() <= result.items()
    assert "[a]" in run_calibrate(text)
    estimated = run_calibrate(text, "--json", "--judge-pass-rate", "0.9", "--judged", "10")
    assert estimated["by_judge_version"]["v1"]["corrected_low"] == pytest.approx(estimated["corrected_low"])
