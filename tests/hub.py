"""A loopback server that answers the hub client from local folders, one for each repository."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

COMMIT = "c" * 40
# A repository named `datasets/org/name@refs/convert/parquet` is that branch, at this commit.
CONVERSION, CONVERTED = "refs/convert/parquet", "d" * 40
TOKEN = "a-token-for-tests"


class Handler(http.server.BaseHTTPRequestHandler):
    @property
    def commit(self):
        is_converted = CONVERTED in self.path or CONVERSION in urllib.parse.unquote(self.path)
        return CONVERTED if is_converted else self.server.commit

    def repository(self, name):
        branch = f"@{CONVERSION}" * (self.commit == CONVERTED)
        return self.server.repositories.get(name + branch)

    def reply(self, status=200, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": self.commit}).items():
            self.send_header(key.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        if match := re.fullmatch(
            r"/api/(?:models/)?((?:datasets/)?[^/]+/[^/]+)(/auth-check/write)?",
            path.partition("/revision/")[0],
        ):
            name, folder = match[1], self.repository(match[1])
            if folder is None and name in self.server.repositories:
                return self.reply(404, X_Error_Code="RevisionNotFound")
            if folder is None:
                return self.reply(401, X_Error_Code="RepoNotFound")
            if match[2]:
                return self.reply(403 if name == "org/read-only" else 200)
            paths = (p.relative_to(folder) for p in folder.rglob("*") if p.is_file())
            info = {"id": name, "sha": self.commit, "private": name in self.server.private}
            files = [{"rfilename": str(p), "size": (folder / p).stat().st_size} for p in paths]
            return self.reply(body=info | {"siblings": files})
        name, _, rest = path.strip("/").partition("/resolve/")
        filename, folder = rest.partition("/")[2], self.repository(name)
        self.server.asked.append(filename)
        if name == "org/gated":
            return self.reply(403, X_Error_Code="GatedRepo")
        if folder is None or not (folder / filename).is_file():
            return self.reply(404, X_Error_Code="EntryNotFound" if folder else "RepoNotFound")
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.send_range(folder / filename, int(asked[1]), int(asked[2]))
        body = (folder / filename).read_bytes()
        return self.reply(body=body, ETag=hashlib.sha1(body).hexdigest())

    do_HEAD = do_GET

    def send_range(self, path, first, last):
        """The server's `drops` takes the bytes that are due, and gives those sent before a drop."""
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        if (sent := self.server.drops(len(body))) is None:
            self.server.ranges.append((path.name, first, first + len(body)))
            span = f"bytes {first}-{first + len(body) - 1}/{path.stat().st_size}"
            return self.reply(206, body, Content_Range=span)
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:sent])
        return None

    def do_POST(self):
        self.answer(self.rfile.read(int(self.headers["Content-Length"])))

    def committed(self, name):
        pass

    def answer(self, body):
        server = self.server
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid credentials"})
        if self.path == "/api/validate-yaml":
            return self.reply(body={"errors": [], "warnings": []})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in server.repositories else 200
            if status == 200:
                (server.root / name).mkdir(parents=True)
                server.repositories[name] = server.root / name
                if asked.get("private") or asked.get("visibility") == "private":
                    server.private.add(name)
            return self.reply(status, {"url": f"{server.address}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if server.refuses_uploads:
            return self.reply(403, {"error": "The storage limit is reached"})
        if action == "preupload":
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(body={"files": [f | how for f in json.loads(body)["files"]]})
        for line in map(json.loads, body.splitlines()[1:]):
            path = server.repositories[name] / line["value"]["path"]
            if line["key"] == "deletedFile":
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(line["value"]["content"]))
        server.commit = hashlib.sha1(body).hexdigest()
        self.committed(name)
        url = f"{server.address}/{name}/commit/{server.commit}"
        return self.reply(body={"commitUrl": url, "commitOid": server.commit})

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve(repositories, root=None):
    """Yields the server. `asked` lists the files asked for; new repositories go in `root`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.root, server.commit = repositories, root, COMMIT
        server.asked, server.private, server.refuses_uploads = [], set(), False
        server.ranges, server.drops = [], lambda size: None
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
