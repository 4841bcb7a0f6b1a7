from hyenakit.data.terminal import printable, token_bar


def test_control_characters_are_spelt_out_and_text_is_left_alone():
    text = "[bold]é\u3000{x}\t\r\n\x1b[2J\x07\x9b\r\u202e"
    assert printable(text) == "[bold]é\u3000{x}\t\n" + r"\x1b[2J\x07\x9b\r\u202e"


def test_the_bar_is_on_stderr_and_leaves_redirected_results_alone(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with token_bar("running", 7) as advance:
        print("a\tb")
        advance(5)
    out, err = capsys.readouterr()
    assert out == "a\tb\n"
    assert "5/7" in err
