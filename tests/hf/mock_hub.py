"""As much of the hub as loading uses, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """status: answer everything with this error; 0 hangs up. after_download: called with each file's name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.heads, self.requests = {}, {}, []
        self.status, self.error_code, self.after_download = None, "", lambda name: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, folder):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.heads[repo] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.status is not None:
            return self.answer(hub.status, X_Error_Code=hub.error_code) if hub.status else None
        owner, name, kind, revision, *file = (*path.removeprefix("/api/models").split("/")[1:], "revision", "main")
        if (repo := f"{owner}/{name}") not in hub.heads:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if (commit := hub.heads[repo] if revision == "main" else revision) not in hub.commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files, file = hub.commits[commit], "/".join(file[:-2])
        if kind == "revision":
            return self.answer(200, json.dumps({"id": repo, "sha": commit}).encode())
        if kind == "tree" and not file:
            listing = [{"type": "file", "path": each, "size": len(files[each]), "oid": commit} for each in files]
            return self.answer(200, json.dumps(listing).encode())
        if file not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.answer(200, files[file], X_Repo_Commit=commit, ETag=hashlib.sha256(files[file]).hexdigest())
        if self.command == "GET":
            hub.after_download(file)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass
