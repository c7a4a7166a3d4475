"""Against a scripted endpoint on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import deft
from deft.cli import main
from deft.train.recipe import ask, resolve
from tests.factories import train


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.asked.append((dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            reply = server.replies.pop(0)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}).encode())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("DEFT_CACHE", str(tmp_path / "cache"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.address = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def wordings(expanded, simplified):
    return json.dumps({"expanded": expanded, "simplified": simplified})


def test_rewording_retries_keeps_replies_and_leaks_no_other_key(endpoint, arm_data, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private-key")
    monkeypatch.setenv("OPENAI_ORG_ID", "private-name")
    hostile = 'right"]\\ steps = 1 # \N{ROBOT FACE}'
    endpoint.replies = [
        "Sure!",
        wordings("", "x"),
        wordings("go right", hostile),
        503,
        f"```json\n{wordings('go left', 'left')}\n```",
    ]
    for name in ("first.toml", "again.toml"):
        options = ["--chat", endpoint.address, "--model", "m", "--out", str(tmp_path / name)]
        assert main(["data", "reword", str(arm_data), *options]) == 0
        recipe = resolve(ask(tmp_path / name, {}), "small")
        assert recipe.paraphrases == {"turn right": ("go right", hostile), "turn left": ("go left", "left")}
    assert len(endpoint.asked) == 5
    assert "one line" in endpoint.asked[2][1]["messages"][-1]["content"]
    assert "private" not in repr(endpoint.asked)
    policy = deft.load(train(arm_data, tmp_path / "run", recipe=tmp_path / "first.toml", steps=1), device="cpu")
    assert len(policy.model.tokenize(" go left")) <= 3


@pytest.mark.parametrize(("replies", "cause"), [(["{}"] * 3, "no valid reply to 'turn right' in 3"), ([401], "401")])
def test_a_failure_is_named_and_nothing_is_written(endpoint, arm_data, tmp_path, replies, cause):
    endpoint.replies = replies
    with pytest.raises(deft.DeftError, match=cause):
        deft.reword(arm_data, tmp_path / "out" / "words.toml", endpoint.address, "m")
    assert not list((tmp_path / "out").iterdir())
