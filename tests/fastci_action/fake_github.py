"""The part of GitHub's REST API that FastCI uses, for pull request 7 of o/r, from fork/r."""

import json
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from urllib.parse import parse_qs, urlsplit

PULLS = "/repos/o/r/pulls"
COMMENTS = "/repos/o/r/issues/7/comments"
COMMENT = "/repos/o/r/issues/comments/"


class FakeGitHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.comments, self.methods, self.head = [], [], ""
        self.exchanges = []  # the method, the target and the body; the status and the reply
        self.failures = {}  # a method, and the status and headers of its next replies
        self.meanwhile = {}  # a method, and what happens just before its next request is served
        self._ids = count(1)

    def add_comment(self, body, login="github-actions[bot]"):
        number = next(self._ids)
        user = login and {"login": login}
        self.comments.append(
            {"id": number, "url": f"{self.url}{COMMENT}{number}", "body": body, "user": user}
        )
        return self.comments[-1]

    def fail(self, method, status, headers=None, times=1):
        self.failures[method] = [(status, headers or {})] * times


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        api, method, url = self.server, self.command, urlsplit(self.path)
        api.methods.append(method)
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        self.sent = sent
        api.meanwhile.pop(method, lambda _: None)(sent)
        if api.failures.get(method):
            status, headers = api.failures[method].pop()
            return self.reply(status, {"message": "Refused"}, headers)
        address, query = f"http://{self.headers['Host']}{url.path}", parse_qs(url.query)
        path = address.removeprefix(api.url)
        pull = {"number": 7, "head": {"sha": api.head, "repo": {"full_name": "fork/r"}}}
        if (method, path) == ("GET", f"{PULLS}/7"):
            return self.reply(200, pull)
        if (method, path) == ("GET", PULLS):
            return self.reply(200, [pull] * (query["head"] == ["fork:topic"]))
        if (method, path) == ("POST", COMMENTS):
            return self.reply(201, api.add_comment(sent["body"]))
        if (method, path) == ("GET", COMMENTS):
            page, size = int(query.get("page", [1])[0]), int(query.get("per_page", [30])[0])
            link = {"Link": f'<{address}?per_page={size}&page={page + 1}>; rel="next"'}
            more = link if page * size < len(api.comments) else {}
            return self.reply(200, api.comments[(page - 1) * size : page * size], more)
        comment = next((each for each in api.comments if each["url"] == address), None)
        if comment and method == "PATCH":
            comment["body"] = sent["body"]
            return self.reply(200, comment)
        if comment and method == "DELETE":
            api.comments.remove(comment)
            return self.reply(204, None)
        return self.reply(404, {"message": "Not Found"})

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def reply(self, status, value, headers=None):
        self.server.exchanges.append((self.command, self.path, self.sent, status, deepcopy(value)))
        self.send_response(status)
        for name, text in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        if value is not None:
            self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass
