from draftlane_runtime.backend.gpu.source import source_digest

KERNEL = "def add(a, b, c):\n    return a + b + c\n"


def digest_of(folder, code):
    (folder / "kernel.py").write_text(code)
    return source_digest(folder)


def test_comments_docstrings_and_layout_leave_the_digest_alone(tmp_path):
    explained = '"""Sums."""\n\ndef add(\n  a, b, c,\n):\n  """Adds."""\n  return (a + b) + c  # in order\n'
    assert digest_of(tmp_path, explained) == digest_of(tmp_path, KERNEL)


def test_the_order_of_a_sum_changes_the_digest(tmp_path):
    assert digest_of(tmp_path, KERNEL.replace("b + c", "(b + c)")) != digest_of(tmp_path, KERNEL)
