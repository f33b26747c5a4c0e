import contextlib
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sitepilot_engine.catalog.templates.command_template import compile_command
from sitepilot_engine.errors import UsageError
from tests.support.catalogs import get_task_spec, make_task_group

SHELLS = [shell for shell in (["dash"], ["bash"], ["busybox", "sh"]) if shutil.which(shell[0])]

# (command, prefix, suffix): the command prints the prefix, the value of {x} and the suffix.
QUOTING_CASES = [
    ("printf '[%s]' {x}", "[", "]"),
    ("printf '[%s]' a{x}b", "[a", "b]"),
    ("printf %s '[{x}]'", "[", "]"),
    ('printf %s "[{x}]"', "[", "]"),
    ("printf %s \"'{x}'\"", "'", "'"),
    ("printf %s '\"{x}\"'", '"', '"'),
    ("printf %s \\'{x}\\\"", "'", '"'),
    ('printf %s "\\"\\{x}]"', '"\\', "]"),
    ('v=a; printf %s "$v{x}]"', "a", "]"),
    ("v=a; printf %s $v{x}]", "a", "]"),
    ('v={x}; printf "[%s]" "$v"', "[", "]"),
    ("printf '[%s]' {x}</dev/null", "[", "]"),
    ("printf '[%s]' {x}2</dev/null", "[", "2]"),
    ("printf '[%s]' ~{x}.", "[~", ".]"),
    ("# it's {nothing}\nprintf '[%s]' {x} # \"\n:", "[", "]"),
    ("printf %s a#'{x}]'", "a#", "]"),
    ("case a in b) ;; a) printf '[%s]' {x};; esac", "[", "]"),
    ("f() { printf '[%s]' \"{x}\"; }; (f)", "[", "]"),
    ('printf %s "${unset:-"a"}$((1 + (2)))" {x}]', "a3", "]"),
    ("printf %s \"`printf '[%s]' {x}`\"", "[", "]"),
    ('printf %s "`printf %s "[{x}]"`"', "[", "]"),
    ("cat <<EOF\n'\n{x}\n\"]\nEOF\n:", "'\n", '\n"]\n'),
    ("cat <<-EOF | cat\n\t[$(printf '%s.' {x})\n\tEOF\n:", "[", ".\n"),
    ("cat <<'EOF'\n$a`\\\n{x}\n\\{{x}}\nEOF\n:", "$a`\\\n", "\n\\{x}\n"),
    ("cat <<'A' >/dev/null; cat <<\"B\"\n'\nA\n[{x}]\nB\n:", "[", "]\n"),
]
WRAPPERS = ["%s", 'printf %%s "$(%s\nprintf .)"', "{ %s\n} | cat", 'v=$(%s\nprintf .); printf %%s "$v"']
FRAGMENTS = [*"'\"`\\$ \t\n;&|(){}*?~#!=,%-a2é", "$(echo x)", "${HOME}", "EOF", "if", "{x}", "\x01", "\x81"]
VALUES = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


def render_command(command, apps=None, **parameters):
    return compile_command(command, list(parameters), apps or {}).render(parameters)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(VALUES, st.lists(st.sampled_from(WRAPPERS), max_size=2))
@example("2", [])
@example("EOF", [])
@example("", [WRAPPERS[1]])
@example("root", [])
def test_value_is_literal_in_every_quoting_context(value, wrappers):
    commands, expected = [], ""
    for command, prefix, suffix in QUOTING_CASES:
        expected += prefix + value + suffix + "".join("." for wrapper in wrappers if "printf ." in wrapper)
        for wrapper in wrappers:
            command = wrapper % command
        commands.append(command)
    script = render_command("\n".join(commands), x=value)
    for shell in SHELLS:
        assert subprocess.run([*shell, "-c", script], capture_output=True).stdout.decode() == expected, shell


def test_case_pattern_in_function_does_not_close_substitution():
    script = render_command("""echo "$(function f { case a in a) printf '[%s]' {x};; esac; }; f)\"""", x="a  *")
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "[a  *]\n"


@pytest.mark.parametrize(
    "command",
    [
        "echo ${HOME} ${x} \\${x} '${x}' \\{x}",
        "awk '{print $1}' | awk '{print}' | awk '/a/{next} { x }'",
        "find . -exec rm {} \\; -o -exec ls '{}' +",
        "echo {a,b} {1..3} {a..z} a{2} 100%",
        "curl -w '%{http_code}'; git rev-parse @{u} HEAD^{tree}; docker ps --format '{{.ID}}'",
        "echo '{\"a\": 1}' $'it\\'s' `echo \\`date\\``",
        "cat <<'a b'\n$HOME\na b",
    ],
)
def test_non_placeholder_braces_are_unchanged(command):
    assert render_command(command, x="1") == command


@pytest.mark.parametrize(
    ("command", "expected_command"),
    [
        ("echo {1..{x}} $(({x} + 1)) ${v:-{x}} t.$${x}", "echo {1..7} $((7 + 1)) ${v:-7} t.$$7"),
        ("echo '{\"a\": {x}}' {{x}} {{other}}", "echo '{\"a\": 7}' {x} {other}"),
        ("echo {{x:03d}} {other:.2f} '{x:1}'", "echo {x:03d} {other:.2f} '{x:1}'"),
    ],
)
def test_values_without_metacharacters_are_inlined(command, expected_command):
    assert render_command(command, x=7) == expected_command


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("fit {sed}", '{sed} is not a parameter of this group. Did you mean "seed"?'),
        ("fit '{sed}'", 'Did you mean "seed"?'),
        ("fit {zzz}", "write {{zzz}}"),
        ("fit {seed.stm}", 'Did you mean "seed.stem"?'),
        ("fit {seed:03d}", "takes no format"),
        ("echo $(({seed} + 1))", "only integers are safe"),
        ("for ((i = 0; i < {seed}; i++)); do :; done", "only integers are safe"),
        ("echo ${v:-{seed}}", "only unquoted tokens are safe"),
        ("echo $'{seed}'", "only unquoted tokens are safe"),
        ("echo `echo \\`echo {seed}\\``", "Use $(…)"),
        ("echo `cat <<'E'\n$v{seed}\nE\n`", "Use $(…)"),
        ("echo \"`echo '$({seed}'`\"", "Use $(…)"),
        ("cat <<{seed}\n", "cannot end a here-document"),
        ("echo 'a", "a closing ' is missing"),
        ("echo $(a", "a closing ) is missing"),
        ("echo " + "$(" * 999, "nests more than"),
    ],
    ids=range(16),
)
def test_unknown_or_unsafe_placeholder_is_rejected(project, command, expected_message):
    error_message = project.get_load_error(make_task_group(command=command, sweep={"seed": [1, "a[$(b)]"]}))
    assert error_message.startswith("run.toml: tasks.t.command: ")
    assert expected_message in error_message


def test_parameter_named_cores_is_rejected_as_ambiguous(project):
    assert "a parameter has that name too" in project.get_load_error(
        make_task_group(command="f {cores}", sweep={"cores": [1]})
    )


@pytest.mark.parametrize(
    ("command", "expected_command"),
    [
        ("fit fit > fit", "@ fit > fit"),
        ("A=fit fit; time fit && echo $(fit) 'fit' | fit", "A=fit @; time @ && echo $(@) 'fit' | @"),
        ("if fit; then 2>fit fit; fi", "if @; then 2>fit @; fi"),
        ("case fit in fit|a) fit;; fit) ;; esac; fit", "case fit in fit|a) @;; fit) ;; esac; @"),
        ("for a in fit; do ./fit; fitter; done; a=(fit)", "for a in fit; do ./fit; fitter; done; a=(fit)"),
        ("cat <<E\nfit\nE\nfit", "cat <<E\nfit\nE\n@"),
        ("function f { fit; }", "function f { @; }"),
        ('cat <<E; echo "$(fit\nfit)"\n\'\nE\nfit', 'cat <<E; echo "$(@\n@)"\n\'\nE\n@'),
        ("{tool} {tool}", "@ fit"),
    ],
)
def test_app_replaces_only_program_names(command, expected_command):
    assert render_command(command, {"fit": "/my apps/fit"}, tool="fit") == expected_command.replace(
        "@", "'/my apps/fit'"
    )


def test_apps_resolve_per_site(project):
    sites = "[sites.a]\napps.fit = 'bin/fit'\n[sites.b]\nhost = 'b'\napps.fit = 'bin/fit'\n[sites.c]\n"
    catalog = project.load_catalog(sites + make_task_group(command="fit"))
    assert [get_task_spec(catalog, site=site).command for site in "abc"] == [
        f"'{project.path}/bin/fit'",
        "~/bin/fit",
        "fit",
    ]


SYNTAX = [*"'\"`\\$ \n;|(){}#<>[]a=", "$(", "$((", "${", "<<", "<<-", "E", "case ", " in ", "esac", ";;", "{x}"]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(SYNTAX), max_size=14).map("".join))
def test_fuzzed_command_is_unchanged_or_raises_usage_error(command):
    with contextlib.suppress(UsageError):
        rendered_command = render_command(command, x="1")
        assert "{x}" in command or "{{" in command or rendered_command == command
