import pytest

from dedup import DedupError
from tests.dedup.reading.support import read, write


def test_a_tree_of_text_files_has_a_tenant_for_each_subfolder(tmp_path):
    texts = {"acme/package.json": '{"name": "x"}', "acme/src/a.py": "pass\n", "globex/t.csv": "a,b\n1,2\n"}
    for name, text in texts.items():
        write(tmp_path / name, text)
    for name in ("acme/logo.png", ".git/config", "globex/.env"):
        write(tmp_path / name, bytes(range(256)))
    requests, summary = read(tmp_path)
    assert [(r.tenant, r.prompt) for r in requests] == [(name.split("/")[0], text) for name, text in texts.items()]
    assert (summary.ignored, summary.bad, summary.formats) == (3, [], {"text files": 3})


def test_a_folder_of_logs_passes_over_its_notes(tmp_path):
    write(tmp_path / "README.md", "Logs")
    write(tmp_path / "1/a.jsonl", '{"prompt": "a"}')
    write(tmp_path / "2/b.log", '{"prompt": "b"}')
    write(tmp_path / "2/c.csv", "prompt\nc\n")
    requests, summary = read(tmp_path)
    assert ([request.prompt for request in requests], summary.ignored) == (["a", "b", "c"], 1)


def test_a_file_named_twice_is_read_once(tmp_path):
    for name in "ba":
        write(tmp_path / "deep" / f"{name}.jsonl", f'{{"prompt": "{name}"}}')
    assert [r.prompt for r in read(tmp_path / "**/*.jsonl", tmp_path / "deep/a.jsonl")[0]] == ["a", "b"]


@pytest.mark.parametrize(("name", "cause"), [("gone.jsonl", "no such file"), ("*.csv", "no file matches")])
def test_a_missing_path_fails_before_any_record(tmp_path, name, cause):
    with pytest.raises(DedupError, match=cause):
        read(write(tmp_path / "bad.jsonl", "{"), tmp_path / name, strict=True)
