"""An OpenAI-compatible server on loopback whose replies a test scripts."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", refusal=None, **fields):
    message = {"role": "assistant", "content": content, "refusal": refusal, **fields}
    return 200, {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
    }


def failure(status, message="failed", code=None):
    return status, {"error": {"message": message, "code": code}}


class ScriptedLlm(ThreadingHTTPServer):
    key = "sk-test-4f9a1c7e2b"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.script = lambda question: completion("a red octagon, a blue circle, a yellow diamond, a triangle")
        self.intercept = lambda request: None
        """Sees the whole request first, and may answer in the script's place."""

    @property
    def questions(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if self.headers["Authorization"] == f"Bearer {self.server.key}":
            status, body = self.server.intercept(request) or self.server.script(request["messages"][-1]["content"])
        else:
            status, body = failure(401, f"Incorrect API key: {self.headers['Authorization']}")
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        with suppress(ConnectionError):  # the client may have timed out
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass
