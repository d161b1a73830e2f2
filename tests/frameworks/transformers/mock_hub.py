"""The few calls of the Hugging Face hub that a push makes, on a loopback port."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self._reply(404, {"error": "the mock has no such page"})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            self._reply(200, {"url": f"{hub.url}/me/model"})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self._reply(200, {"files": [each | plain for each in json.loads(body)["files"]]})
        elif "/commit/" not in self.path:
            self._reply(200, {})
        elif hub.is_refusing:
            self._reply(403, {"error": "the mock refuses"})
        else:
            hub.is_reached.set()
            assert hub.may_commit.wait(60)
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            contents = {each["path"]: base64.b64decode(each["content"]) for each in files}
            hub.commits.append((header["summary"], contents))
            oid = f"{len(hub.commits):040x}"
            self._reply(200, {"commitUrl": f"{hub.url}/me/model/commit/{oid}", "commitOid": oid})


class MockHub(ThreadingHTTPServer):
    """`commits` has each one's message and files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = []
        self.is_refusing = False
        self.is_reached, self.may_commit = threading.Event(), threading.Event()
        self.may_commit.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def download(self, folder):
        for _, contents in self.commits:
            for name, content in contents.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        return folder
