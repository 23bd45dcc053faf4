import json

import pytest

from draftlane import DraftlaneError, Message
from draftlane.bench.workloads import built_in_workloads
from draftlane.cli.inputs.prompts import read_workload

FIRST = 'Say "é", twice'
SECOND = "b; c\u2028d"


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def shared(text):
    return {
        "id": 1,
        "conversations": [
            {"from": "gpt", "value": "…"},
            {"from": "human", "value": text},
            {"from": "human", "value": "more"},
        ],
    }


FILES = {
    "plain.txt": f"{FIRST}\n\n  {SECOND} \n{FIRST}",
    "prompt.jsonl": lines({"prompt": FIRST, "messages": None}, {"prompt": SECOND}),
    "turns.JSONL": lines({"turns": [FIRST, "more"]}, {"turns": [SECOND]}) + "\n\n",
    "messages.json": lines(
        {"messages": [{"role": "user", "content": FIRST}, {"role": "assistant", "content": "…"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": SECOND}]}]},
    ),
    "no-suffix": lines({"prompt": FIRST}, {"prompt": SECOND}),
    "sharegpt.json": json.dumps([shared(FIRST), {"conversations": []}, shared(SECOND)], indent=2),
    "commas.csv": f'id, Prompt\n1, "Say ""é"", twice"\n,\n2,{SECOND}\n',
    "semicolons.csv": f'sep=;\nMy prompts\nprompt;note\n"Say ""é"", twice";\n"{SECOND}";x\n',
    "tabs.tsv": f"n\tprompt\n1\t{FIRST}\n2\t{SECOND}\n",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_every_format_gives_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_workload(tmp_path / name).conversations == [(Message("user", FIRST),), (Message("user", SECOND),)]


def test_messages_keep_their_history(tmp_path):
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    (tmp_path / "a.jsonl").write_text(lines({"messages": messages}))
    assert read_workload(tmp_path / "a.jsonl").prompt(0) == [Message(**message) for message in messages]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"text": "b"}', "line 2: expected an object with prompt"),
        ("a.jsonl", b'{"prompt": 5}', "line 1: expected"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: each message needs"),
        ("a.jsonl", b'{"messages": []}', "line 1: no message is from the user"),
        ("a.json", b'[\n{"prompt": "a"},\n7]', "line 3: expected"),
        ("a.json", b'[{"conversations": [{"from": "person", "value": "a"}]}]', "line 1: unknown role 'person'"),
        ("a.json", b'[{"prompt": "a"},', "never closed"),
        ("a.json", b"[" * 100_000, "line 1: .*nested too deeply"),
        ("a.csv", b"question\nhi\n", "line 1: no column is named prompt"),
        ("a.csv", b"prompt,prompt\na,b\n", "line 1: two columns"),
        ("a.csv", b'id,prompt\n1,"two\nlines"\n2,a, b\n', "line 4: more cells"),
        ("a.csv", b'prompt\nfine\n"never closed\nmore\n', "line 3: not valid CSV"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.txt", "hi".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", b"\n \n", "has no prompts"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DraftlaneError, match=cause):
        read_workload(tmp_path / name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(DraftlaneError, match="limit of 1024 MiB"):
        read_workload(tmp_path / "huge.txt")


def test_no_two_streams_get_the_same_prompt():
    for workload in built_in_workloads():
        assert len({tuple(workload.prompt(index)) for index in range(200)}) == 200
