"""A model hub on the loopback address, with as much of the protocol as the hub's own client needs for a download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_INFO = re.compile(r"/api/models/(?P<name>[^/]+/[^/?]+)(?:/revision/(?P<revision>[^/?]+))?(?P<file>)")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    """Serves `owner/name`. `revisions` holds the content of each file, by revision and path."""

    outage = None  # a status to answer with, or "silent"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.url = {"main": {}}, f"http://127.0.0.1:{self.server_port}"
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


def commit_of(files):
    return hashlib.sha1(b"".join(name.encode() + content for name, content in sorted(files.items()))).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.outage == "silent":
            self.server.stopped.wait()
            return
        status, headers, body = (self.server.outage, {}, b"") if self.server.outage else self._answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self):
        asked = _INFO.fullmatch(self.path) or _FILE.fullmatch(self.path)
        if not asked or asked["name"] != "owner/name":
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revisions = self.server.revisions | {commit_of(files): files for files in self.server.revisions.values()}
        if (files := revisions.get(unquote(asked["revision"] or "main"))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not asked["file"]:
            info = {"id": asked["name"], "sha": commit_of(files), "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        if (content := files.get(unquote(asked["file"]))) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": commit_of(files), "ETag": hashlib.sha1(content).hexdigest()}, content

    def log_message(self, *_):
        pass
