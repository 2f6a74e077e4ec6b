"""As much of W&B's server as the real client needs to log, to resume, and to be a sweep's agent."""

import gzip
import json
import re
from http.server import BaseHTTPRequestHandler

import yaml

PROJECT = {"id": "p", "name": "llarp", "entity": {"id": "e", "name": "me"}}


class Handler(BaseHTTPRequestHandler):
    """Its server has `runs` by id, and a `sweep` with `trials` to hand out."""

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
        if self.path.endswith("/file_stream"):
            lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.runs[self.path.split("/")[-2]]["history"] += map(json.loads, lines)
            return self.answer({})
        self.answer({"data": self.query(body["query"], body.get("variables") or {})})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.answer({})

    def answer(self, body):
        content = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def query(self, text, given):
        runs, name = self.server.runs, re.search(r"(?:query|mutation) (\w*)", text)[1]
        if name == "UpsertBucket":
            run = runs.setdefault(its_id := given.get("name") or given["id"], {"history": []})
            run.update({key: value for key, value in given.items() if value is not None})
            bucket = {"id": its_id, "name": its_id, "displayName": run.get("displayName"), "project": PROJECT}
            return {"upsertBucket": {"bucket": bucket}}
        if name == "RunResumeStatus":
            return {"model": PROJECT | {"bucket": resumable(given["name"], runs.get(given["name"]))}}
        if name == "CreateRunFiles":
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": file, "uploadUrl": url} for file in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if "createAgent" in text:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in text:
            is_idle = not json.loads(given["runState"])
            trials = [self.server.trials.pop(0)] if is_idle and self.server.trials else []
            commands = [
                {
                    "type": "run",
                    "program": "llarp",
                    "run_id": its_id,
                    "args": {k: {"value": v} for k, v in its.items()},
                }
                for its_id, its in trials
            ]
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if "sweep(" in text:
            return {
                "project": {
                    "sweep": {
                        "id": "s1",
                        "name": "s1",
                        "config": yaml.safe_dump(self.server.sweep),
                        "runs": {"edges": []},
                    }
                }
            }
        return {"viewer": {"id": "u", "entity": "me", "username": "me"}}


def resumable(its_id, run):
    if run is None:
        return None
    history = run["history"]
    return {
        "id": its_id,
        "name": its_id,
        **dict.fromkeys(("summaryMetrics", "config"), "{}"),
        **dict.fromkeys(("eventsLineCount", "logLineCount"), 0),
        "historyLineCount": len(history),
        "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
        "eventsTail": "[]",
        "wandbConfig": '{"t": 1}',
        "tags": run.get("tags"),
    }
