"""A scripted model behind Anthropic's and OpenAI's APIs. An agent fixes a bug, tests and commits.

It prints its port. Its last answer is what the agent's tools reported, so a test can read that.
"""

import json
import os
import ssl
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

Json = dict[str, Any]

SECRET = os.environ["SECRET"]
PATIENCE_MS = 600_000
TEST = "node --test"
COMMIT = "git add -A && git commit -m 'Fix the sum'"
NOTES = "The sum was a difference.\n"
CLAUDE_CALLS: list[tuple[str, Json]] = [
    ("Read", {"file_path": "/src/sum.js"}),
    ("Edit", {"file_path": "/src/sum.js", "old_string": "a - b", "new_string": "a + b"}),
    ("Write", {"file_path": "/src/NOTES.md", "content": NOTES}),
    ("Bash", {"command": TEST, "timeout": PATIENCE_MS}),
    ("Bash", {"command": COMMIT, "timeout": PATIENCE_MS}),
]
PATCH = f"""*** Begin Patch
*** Update File: sum.js
@@
-exports.sum = (a, b) => a - b;
+exports.sum = (a, b) => a + b;
*** Add File: NOTES.md
+{NOTES}*** End Patch
"""
# Codex's model calls its tools from JavaScript, and polls a command that takes long.
RUN = """let step = await tools.exec_command({cmd: %s});
text(step.output);
while (step.session_id)
  text((step = await tools.write_stdin({session_id: step.session_id})).output);
"""
CODEX_CALLS = [
    f"text(await tools.apply_patch({json.dumps(PATCH)}));",
    *(RUN % json.dumps(command) for command in (TEST, COMMIT)),
]


def messages(request: Json) -> Iterator[Json]:
    """The events of Anthropic's Messages API."""
    turns = (turn["content"] for turn in request["messages"] if isinstance(turn["content"], list))
    results = [block for turn in turns for block in turn if block["type"] == "tool_result"]
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(results)}", "type": "message", "role": "assistant", "content": []}
    yield {
        "type": "message_start",
        "message": {**message, "model": request["model"], "usage": usage},
    }
    block: Json
    if request.get("tools") and len(results) < len(CLAUDE_CALLS):
        name, arguments = CLAUDE_CALLS[len(results)]
        block = {"type": "tool_use", "id": f"toolu_{len(results)}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        reason = "tool_use"
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": json.dumps([own["content"] for own in results])}
        reason = "end_turn"
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def responses(request: Json) -> Iterator[Json]:
    """The events of OpenAI's Responses API."""
    results = [item for item in request["input"] if item.get("type") == "custom_tool_call_output"]
    item: Json
    if len(results) < len(CODEX_CALLS):
        script = f'// @exec: {{"yield_time_ms": {PATIENCE_MS}}}\n{CODEX_CALLS[len(results)]}'
        call = f"call_{len(results)}"
        item = {"type": "custom_tool_call", "call_id": call, "name": "exec", "input": script}
    else:
        text = {"type": "output_text", "text": json.dumps([own["output"] for own in results])}
        item = {"type": "message", "role": "assistant", "content": [text]}
    yield {"type": "response.created", "response": {"id": "resp"}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": "resp"}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.reply(200 if self.path.endswith("/hello") else 404)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        script = {"/v1/messages": messages, "/v1/responses": responses}.get(self.path.split("?")[0])
        if (
            self.headers["X-Api-Key"] != SECRET
            and self.headers["Authorization"] != f"Bearer {SECRET}"
        ):
            self.reply(401)
        elif script is None:
            self.reply(404)
        else:
            events = script(json.loads(body))
            self.reply(
                200, "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
            )

    def reply(self, status: int, events: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(events)))
        self.end_headers()
        self.wfile.write(events.encode())


context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
context.load_cert_chain("server.pem", "server.key")
with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
    server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    print(server.server_address[1], flush=True)
    server.serve_forever()
