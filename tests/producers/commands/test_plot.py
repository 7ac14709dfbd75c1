def test_plot_writes_a_column_wide_pdf_and_its_numbers_from_printed_lines(lab):
    keys = {"seeds": [1, 3], "grid": {"method": ["a", "b"]}, "metrics": {"acc": "acc: {}"}}
    lab.labq("grid", lab.config("s.yaml", command="sh -c 'echo {method} acc: 0; echo acc: {seed}'", **keys))
    lab.labq("plot", "0", "-o", "out/curves.pdf", MPLBACKEND="absent")
    pdf = (lab.dir / "out/curves.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in pdf
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert "\nb,acc,2,2.0,1.414" in (lab.dir / "out/curves.csv").read_text()
    assert ".pdf, .svg or .png" in lab.labq("plot", "0", "-o", "curves.jpg", code=2).stderr
    (lab.dir / "data.csv").write_text("x,y\n")
    assert "would replace data.csv" in lab.labq("plot", "0", "-o", "data.png", code=2).stderr
    assert (lab.dir / "data.csv").read_text() == "x,y\n"
