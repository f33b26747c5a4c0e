import subprocess

import pytest

from sitepilot_engine.worker.inlining import inline_functions

SOURCE = """
# @inline
print_word() {
    # a comment that names print_twice
    echo "$word" && ls /no/such/path
} 2>/dev/null

# @inline
print_twice() {
    print_word
    print_word
}

print_word_count() { echo $#; }

word=a
print_twice || print_word_count x y
"""


def run_script(script):
    result = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    return result.stdout, result.stderr


def test_expanded_script_behaves_as_its_source_without_the_calls():
    script = inline_functions(SOURCE)
    assert run_script(script) == run_script(SOURCE) == ("a\na\n2\n", "")
    assert script.count("print_twice") == 1  # its definition


@pytest.mark.parametrize("line", ["return 1", 'echo "$1"', 'echo "${2-}"', 'echo "$@"', "set -- a"])
def test_function_that_needs_its_own_call_frame_is_rejected(line):
    with pytest.raises(ValueError, match="neither arguments nor `return`: broken"):
        inline_functions(f"# @inline\nbroken() {{\n    {line}\n}}\n")
