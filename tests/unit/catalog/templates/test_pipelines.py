"""Wrapping a pipeline's stages changes nothing but the status after SIGPIPE."""

import subprocess

import pytest

from sitepilot_engine.catalog.templates.pipelines import wrap_pipeline_stages


@pytest.mark.parametrize(
    ("command", "wrapped_stage_count"),
    [
        ("echo 'a|b' \"c|d\" e\\|f $((1 | 2)) ${x:-|} # g | h", 0),
        ("echo a >|file; [[ a =~ ^(a|b)$ || b == c ]] && ((1 | 2)) && cat file", 0),
        ("shopt -s extglob\ntouch a; echo @(a|b); x=(if 'a|b' done); echo ${x[1]}", 0),
        ("case b in a|b) echo a | cat ;; (c | d) : ;; esac | cat", 2),
        ("case a in\n# c\na) echo esac | cat\nesac", 1),
        ("cat <<E | sort\nb | $(echo c | cat)\na\nE\necho end", 2),
        ("cat <<'E' |\n$(a | b)\nE\ncat", 1),
        ("echo a \\\n | cat |& cat 2>&1 &>file & wait; cat file", 2),
        ("for x in done fi; do echo $x | cat; done | sort", 2),
        ("set -- a; for x do echo $x | cat; done; for ((i = 0; i < 1; i++)) do echo | cat; done", 2),
        ("if (echo a) | cat; then { echo b; } | cat; elif :; then :; else :; fi 2>&1 | cat", 3),
        ("f() { echo a | cat; }; function g { f | cat; }; h () (g | cat); X=1 h | cat", 4),
        ('cat <(echo a | cat) | cat; echo "$(echo b | cat)" `echo c | cat`', 4),
        ("! time echo a | false; echo $?", 1),
        ("false | true; echo ${PIPESTATUS[@]} | cat", 1),
        ("echo a | cat; if then", 0),
        ("echo a | | cat", 0),
        ("echo a | cat )", 0),
    ],
)
def test_wrapped_command_behaves_like_the_original(tmp_path, command, wrapped_stage_count):
    wrapped_command = wrap_pipeline_stages(command)
    assert wrapped_command.count("trap") == wrapped_stage_count
    expected, actual = (
        subprocess.run(["bash", "-o", "pipefail", "-c", text], cwd=tmp_path, capture_output=True, timeout=30)
        for text in (command, wrapped_command)
    )
    assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout)
