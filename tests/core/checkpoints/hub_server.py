"""A loopback server for the Hub endpoints that huggingface_hub uses to commit and download."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

REPO = r"([\w.-]+/[\w.-]+)"
LICENSES = ["mit", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "other"]


@dataclass
class Repo:
    private: bool
    git: str = "sha1"  # the hash algorithm of commits and of files outside LFS
    commits: dict = field(default_factory=dict)  # commit -> path -> content, oldest first

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        commit_hash = hashlib.new(self.git, repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[commit_hash] = files
        return self.head


def is_lfs_file(path):
    return path.endswith((".safetensors", ".pt"))


def compute_oid(path, data, git="sha1"):
    if is_lfs_file(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.new(git, b"blob %d\0%b" % (len(data), data)).hexdigest()


class HubServer(ThreadingHTTPServer):
    token = "hf_for_the_loopback_hub"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.repos, self.objects, self.requests = {}, {}, []
        self.down = False  # close every connection without a response
        self.status_queue = []  # the status of each of the next requests; None is a normal response
        self.errors = {}  # (status, headers) by a pattern of the request
        self.git = "sha1"  # of new repositories
        self.writable = True
        self.gated = set()
        self.transform_download = bytes  # applied to the content of an LFS file

    def publish(self, name, files):
        """Commit exactly these files, without going through the client."""
        self.objects |= {compute_oid(path, data): data for path, data in files.items()}
        return self.repos.setdefault(name, Repo(False, self.git)).commit(dict(files))


class Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {self.path.partition('?')[0]}"
        self.server.requests.append(request)
        if self.server.down:
            return
        if self.server.status_queue and (status := self.server.status_queue.pop(0)):
            return self.send(status, headers={"Retry-After": 0})
        for pattern, (status, headers) in self.server.errors.items():
            if re.search(pattern, request):
                return self.send(status, headers=headers)
        is_write = self.command == "POST" and not request.endswith("validate-yaml")
        if is_write and not (self.logged_in and self.server.writable):
            return self.send(403 if self.logged_in else 401)
        for pattern, handler in (
            (r"POST /api/repos/create", self.create_repo),
            (r"POST /api/validate-yaml", self.validate_card),
            (rf"GET /api/models/{REPO}(?:/revision/(\w+))?", self.get_info),
            (rf"GET /api/models/{REPO}/tree/(\w+)", self.list_tree),
            (rf"POST /api/models/{REPO}/preupload/main", self.preupload),
            (rf"POST /{REPO}\.git/info/lfs/objects/batch", self.prepare_lfs_batch),
            (r"PUT /lfs/(\w+)", self.store_lfs_object),
            (r"POST /lfs-verify", self.verify_lfs_object),
            (rf"POST /api/models/{REPO}/commit/main", self.create_commit),
            (rf"(?:HEAD|GET) /{REPO}/resolve/([^/]+)/(.+)", self.resolve_file),
            (r"(?:HEAD|GET) /lfs/(\w+)", self.send_lfs_object),
        ):
            if match := re.fullmatch(pattern, request):
                return handler(*match.groups())
        self.send(404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    @property
    def logged_in(self):
        return self.headers.get("Authorization") == f"Bearer {self.server.token}"

    def send(self, status, body=None, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        self.send_response(status)
        for key, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass

    def create_repo(self):
        payload = json.loads(self.body)
        name = f"{payload['organization']}/{payload['name']}"
        exists = name in self.server.repos
        if not exists:
            self.server.repos[name] = Repo(payload.get("visibility") == "private", self.server.git)
            self.server.repos[name].commit({".gitattributes": b"*.safetensors filter=lfs\n"})
        self.send(409 if exists else 200, {"url": f"{self.server.url}/{name}"})

    def validate_card(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if metadata["license"] not in LICENSES:
            return self.send(400, {"errors": [{"message": f'"license" must be one of {LICENSES}'}]})
        self.send(200)

    def get_info(self, name, revision):
        if not (repo := self.server.repos.get(name)):
            return self.send(401)
        commit = revision if revision in repo.commits else repo.head
        siblings = []
        for path, data in repo.commits[commit].items():
            lfs = {"size": len(data), "sha256": compute_oid(path, data), "pointerSize": 130}
            siblings.append({"rfilename": path, "lfs": lfs if is_lfs_file(path) else None})
        self.send(200, {"id": name, "sha": commit, "private": repo.private, "siblings": siblings})

    def list_tree(self, name, commit):
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": compute_oid(path, data)}
            for path, data in self.server.repos[name].commits[commit].items()
        ]
        self.send(200, entries)

    def preupload(self, name):
        existing_files = self.server.repos[name].files
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if is_lfs_file(path) else "regular",
                "shouldIgnore": False,
                "oid": compute_oid(path, existing_files[path], self.server.git)
                if path in existing_files
                else None,
            }
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.send(200, {"files": files})

    def prepare_lfs_batch(self, name):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.objects:
                item["actions"] = {
                    "upload": {"href": f"{self.server.url}/lfs/{item['oid']}"},
                    "verify": {"href": f"{self.server.url}/lfs-verify"},
                }
        self.send(200, {"transfer": "basic", "objects": objects})

    def store_lfs_object(self, digest):
        if hashlib.sha256(self.body).hexdigest() != digest:
            return self.send(400)
        self.server.objects[digest] = self.body
        self.send(200)

    def verify_lfs_object(self):
        self.send(200 if json.loads(self.body)["oid"] in self.server.objects else 404)

    def create_commit(self, name):
        repo = self.server.repos[name]
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and not repo.head.startswith(value.get("parentCommit", "")):
                return self.send(412)
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        commit_hash = repo.commit(files)
        self.send(
            200,
            {
                "commitOid": commit_hash,
                "commitUrl": f"{self.server.url}/{name}/commit/{commit_hash}",
            },
        )

    def resolve_file(self, name, revision, path):
        repo = self.server.repos.get(name)
        if name in self.server.gated:
            return self.send(401, headers={"X-Error-Code": "GatedRepo"})
        if repo is None or (repo.private and not self.logged_in):
            return self.send(401)
        commit = repo.head if revision == "main" else revision
        if commit not in repo.commits:
            return self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit}
        data = repo.commits[commit].get(path)
        if data is None:
            return self.send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        etag = compute_oid(path, data, repo.git)
        if not is_lfs_file(path):
            return self.send(200, data, headers | {"ETag": f'"{etag}"'})
        # As on the real Hub, an LFS file is served by another host.
        location = f"{self.server.url.replace('127.0.0.1', 'localhost')}/lfs/{etag}"
        linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data), "Location": location}
        self.send(302, b"", headers | linked)

    def send_lfs_object(self, digest):
        self.send(200, self.server.transform_download(self.server.objects[digest]))
