import pytest

from fuzzer.cli.pairs_file import read_pairs


@pytest.mark.parametrize(
    "text",
    [
        "problem,solution\np é.py,in/s.py\n",
        "\ufeffProblem;SOLUTION\r\np é.py;in\\s.py\r\n;\r\n",
        "sep=;\rproblem;solution\rp é.py;in/s.py",
        'Run 7,,\n\nnote\t Solution \tproblem\n"a\tb"\t in/s.py\t"p é.py"\n\n',
        'problem, solution\n"p é.py", "in/s.py"\nproblem,solution\n',
    ],
)
def test_it_is_read_as_spreadsheets_save_it(tmp_path, text):
    (file := tmp_path / "pairs.csv").write_bytes(text.encode())
    [(problem, solution, _)] = read_pairs(str(file))
    assert (problem, solution) == (str(tmp_path / "p é.py"), str(tmp_path / "in/s.py"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"p.py,s.py\n", "no columns"),
        (b"problem,solution\n", "0 pairs"),
        (b"problem,solution\np.py,s.py\np.py,\n", "line 3: no solution"),
        (b"problem,solution,solution\np.py,s.py,t.py\n", "two columns"),
        ("problem,solution\np.py,s.py".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_one_is_refused_before_anything_is_made(cli, tmp_path, content, words):
    (tmp_path / "pairs.csv").write_bytes(content)
    cli("verify", "--pairs", "pairs.csv").assert_refused(words)
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.csv"]
