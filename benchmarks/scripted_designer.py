"""`llarp design` on MountainCar, with a script in the model's place. Further words are its settings.

The script holds a reward that works, and gives it only after the feedback on two that do not. So this shows
that the loop works, and nothing about any model.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import llarp


def reply_to(conversation: str) -> str:
    if "That is refused" in conversation:
        return "speed = abs(velocity)"
    if "had 0% success" in conversation:
        return "speed = numpy.abs(velocity)"
    return "near = -abs(position - 0.5)"


class Script(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        reply = reply_to("\n".join(message["content"] for message in messages))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", 0), Script) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        agent = f"agent.endpoint=http://127.0.0.1:{server.server_port}/v1", "agent.model=script"
        search = (
            "config=examples/mountain_car.yaml",
            "rounds=3",
            "proposals=1",
            "run.dir=runs/scripted_designer",
        )
        sys.exit(llarp.main(["design", *search, *agent, *sys.argv[1:]]))
