"""All secrets here are made up, and most are put together so that no scanner takes them for real."""

import base64
import json
import pprint
import random
import shlex
import string
import textwrap
from urllib.parse import quote, quote_plus

import pytest

from c4 import Cohort, Diagnosis
from fastci_action.injected._fastci.secrets.masking import masked
from fastci_action.report.files import id_list
from fastci_action.report.model import Entry, Report
from fastci_action.support.redaction import redacted

pytestmark = pytest.mark.usefixtures("started_once")

BASE62 = string.ascii_letters + string.digits
SETTINGS = {
    "TOKENIZERS_PARALLELISM": "false",
    "MAX_TOKENS": "4096",
    "TOKENIZER": "meta-llama/Llama-3.1-8B",
    "MODEL": "Qwen2ForSequenceClassification",
    "EOS_TOKEN": "end_of_text",
    "HF_TOKEN_PATH": "/home/runner/.cache/huggingface/token",
    "GOOGLE_APPLICATION_CREDENTIALS": "/home/runner/work/key.json",
    "SSH_AUTH_SOCK": "/tmp/ssh-Xq3fZ9aB/agent.412",
    "PWD": "/home/runner/work/trainer",
    "GIT_AUTHOR_NAME": "Somebody Else",
    "GITHUB_SHA": "3f786850e387550fdab836ed7e6dc881de23001b",
    "CACHE_KEY": "linux-3f786850e387550fdab836ed7e6dc881de23001b",
    "USE_AUTH": "true",
    "POSTGRES_PASSWORD": "postgres",
    "SECRET_KEY": "test-key-for-the-trainer",
    "HF_TOKEN": "",
    "INDEX_URL": "https://ci:Zq81mmXw02Lk@pypi.example/simple",
}


def hidden(text, **environment):
    return masked([text], environment).get(text, text)


def drawn(size, letters=BASE62, seed=0):
    return "".join(random.Random(seed).choices(letters, k=size))


def leaks(secret, text, size=8):
    return [
        secret[n : n + size] for n in range(len(secret) - size + 1) if secret[n : n + size] in text
    ]


def as_shown(secret, chance):
    """Texts, each with the form in which it holds the secret."""
    cut, lead = chance.randrange(len(secret)), "x" * chance.randrange(3)
    for form in (secret, repr(secret), json.dumps(secret), shlex.quote(secret)):
        yield f"401 for {form}, again", form
    for form in (quote(secret), quote(secret, safe=""), quote_plus(secret)):
        yield f"GET /a?b={form}&c=1", form
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        form = encode(f"{lead}{secret}".encode()).decode()
        yield f"sent {form}", form
    yield f"assert '{secret[:12]}...{secret[-13:]}' == ''", secret
    yield f"…{secret[cut:]} was refused", secret
    yield f"E   Skipping {cut} identical leading characters\nE   - {secret[cut:]}\nE   + a", secret
    yield "\nE   ".join(textwrap.wrap(secret, chance.randint(9, 30))), secret


@pytest.mark.parametrize("seed", range(40))
def test_no_form_of_a_variables_secret_is_left_and_all_else_is(seed):
    chance = random.Random(seed)
    letters = chance.choice([BASE62, "0123456789abcdef", BASE62 + "+/=&%'\"\\é@"])
    secret = drawn(chance.randint(26, 90), letters, seed)
    name = chance.choice(["HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "DEPLOY_KEY", "npm_auth"])
    for text, form in as_shown(secret, chance):
        shown = hidden(f"before\n{text}\nafter", **{name: secret})
        assert not leaks(form, shown), text
        assert (shown[:7], shown[-6:]) == ("before\n", "\nafter")


@pytest.mark.parametrize(
    ("secret", "text", "shown"),
    [
        ("pk_" + drawn(34), "'{0:.6}...{tail}' == 1", "'***...***' == 1"),
        ("hunter2", "login {} failed, hunter22 too", "login *** failed, hunter22 too"),
        ("correct horse battery staple", "'{0:.12}...ttery staple'", "'***...***'"),
        ("correct horse battery staple", "{}; the correct way", "***; the correct way"),
        (drawn(20), "{0:.16}\nE   x{tail}", "***\nE   x{tail}"),
        (drawn(19), "{0:.16}\nE   {tail}", "***\nE   ***"),
        (drawn(30) + "\n", "{0:.30}!", "***!"),
        ("https://chat.example/hook/" + drawn(24), "{}", "https://chat.example/hook/***"),
    ],
)
def test_remnants_and_weak_secrets(secret, text, shown):
    tail = secret[-3:]
    assert hidden(text.format(secret, tail=tail), MY_SECRET=secret) == shown.format(tail=tail)


@pytest.mark.parametrize(
    "text",
    [
        *(f"401 for {prefix}{{}}." for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-")),
        *("line\\nsk-ant-api03-{}", "xoxb-12-{}", "AIza{}", "eyJhbGciOiJ9.eyJzdWIiOjF9.{}"),
        *("https://user:{}@host/a", "git+https://{}@host/a.git", "redis://:{}@host"),
        *("u=https%3A%2F%2Fme%3A{}%40host", "https://host/a?x=1&access_token={}&y=2"),
        *("{{'Authorization': 'Bearer {}'}}", "authorization: Basic {}", "x-api-key: {}"),
        *("password = '{}'", '{{"client_secret":"{}"}}', "DB_PASS={} make", "--token={}"),
        "https://hooks.slack.com/services/T0/B0/{}",
    ],
)
def test_a_secret_in_no_variable_is_known_by_its_shape_or_place(text):
    shown = hidden(text.format(drawn(36)))
    assert "***" in shown
    assert not leaks(drawn(36), shown, 4)


def test_such_a_token_is_known_when_shortened_or_encoded_and_in_other_texts():
    token = "hf_" + drawn(34)
    assert hidden(f"'{token[:12]}...{token[-13:]}'") == "'***'"
    assert hidden("sent " + base64.b64encode(f"me:{token}".encode()).decode()) == "sent ***"
    assert redacted([f"- {token[20:]}", token]) == ["- ***", "***"]


def test_each_line_of_a_key_is_hidden():
    lines = [drawn(size, BASE62 + "+/", size) for size in (64, 65, 66, 12)]
    armour = "-----{} OPENSSH PRIVATE " + "KEY-----"
    key = "\n".join([armour.format("BEGIN"), *lines, armour.format("END")])
    shown = [hidden(key), hidden(repr(key)), hidden(key[100:])]
    shown += [hidden(f"bad line {line}", SSH_KEY=key) for line in lines]
    assert not leaks("".join(lines), " ".join(shown))


@pytest.mark.parametrize(
    "dump",
    [
        "environ({!r})".format,
        lambda variables: f"environ({variables!r})"[:30] + "..." + repr(variables)[-25:],
        pprint.pformat,
        json.dumps,
        lambda variables: "\n".join(map("=".join, variables.items())),
    ],
)
def test_a_dump_of_the_environment_shows_no_value_that_could_be_a_secret(dump):
    secrets = {"DEPLOY": "open sesame now", "WANDB": drawn(40, "0123456789abcdef")}
    variables = {"DEPLOY": "", **SETTINGS, **secrets}
    shown = hidden(dump(variables) + "\nQwen2ForSequenceClassification", **variables)
    assert not [each for each in (*secrets.values(), "Zq81mmXw02Lk") if leaks(each, shown)]
    assert shown.endswith("\nQwen2ForSequenceClassification")
    assert shown.count("4096") == dump(variables).count("4096")


def test_ordinary_output_is_left_alone():
    ordinary = [
        *(f"{name}={value}" for name, value in list(SETTINGS.items())[:-4]),
        "tests/postgres/test_postgres.py::test_key_for_the_trainer[hf_gpt2-task-1024] passed",
        "token = tokenizer.eos_token; key = 'model.layers.0.self_attn.q_proj.weight'",
        "hf_hub_download(repo, token=token, revision='3f786850e387550fdab836ed7e6dc881de23001b')",
        "password = read_password(path2)\nself.api_key = api_key\ntoken = 'Hello'",
        "https://pypi.example/simple git@host:a/b.git http://localhost:8080/@me ssh://git@host/a",
        "f'https://{user}:{password}@host' f'Bearer {token}' Bearer authentication failed",
        "tensor([0.1234, ..., 0.5678]) 'hf_hub_down...load_file' running test... max_tokens=128000",
    ]
    assert masked(ordinary, SETTINGS) == {}
    assert hidden("as ci with Zq81mmXw02Lk", **SETTINGS) == "as ci with ***"


def test_every_text_of_a_report_is_redacted_and_no_outcome(monkeypatch):
    monkeypatch.setenv("A_TOKEN", secret := drawn(30))
    monkeypatch.setenv("A_PASSWORD", "needs-gpu")

    def report(text):
        found = Diagnosis("hang", (1,), text, text, (Cohort((1,), text, (text,)),))
        fields = {"diagnoses": (found,), "workload": {text: (2, 1)}, "stand_in": text}
        entry = Entry(id=text, decision="run", reason=text, outcome="needs-gpu", **fields)
        return Report(verdict="failed", base="", head="", errors=(text,), tests=(entry,))

    assert redacted(report(f"a {secret}")) == report("a ***")
    ids = [f"a.py::f[1-{secret}]", f"a.py::f[2-{secret}]", f"a.py::C::f_{secret}", "a.py::g[1]"]
    assert id_list(ids).split() == ["a.py::f", "a.py::C", "a.py::g[1]"]


def test_no_output_of_any_command_has_a_secret(checkout, monkeypatch, tmp_path):
    given, in_file, loaded = drawn(32, seed=1), drawn(9000, seed=2), drawn(24, "abcdef123", 3)
    monkeypatch.setenv("SERVICE_TOKEN", given)
    (tmp_path / "token").write_text(f"hf_{in_file}")  # longer than what is kept of an output
    (tmp_path / "dotenv").write_text(loaded)
    tests = """\
        import os, pytest
        from pathlib import Path
        os.environ["LOADED_KEY"] = Path("../dotenv").read_text()
        given = os.environ["SERVICE_TOKEN"]
        @pytest.mark.parametrize("token", [given])
        def test_compares(token): assert "Token " + token == "Token " + token[:-3]
        def test_reads(): raise PermissionError(Path("../token").read_text())
        def test_loads(): raise PermissionError("401 for " + os.environ["LOADED_KEY"])
        def test_dumps(): os.environ["MISSING"]
        def test_skips(): pytest.skip("no access for " + given + os.environ["LOADED_KEY"])
        """
    checkout.commit({"test_a.py": tests, "pyproject.toml": "[tool.fastci]\nconfirm = false\n"})
    forms = [tmp_path / name for name in ("junit.xml", "page.html")]
    ran = checkout.run("--junit", forms[0], "--html", forms[1])
    shown = [ran.output, ran.comment, json.dumps(ran.report), *(f.read_text() for f in forms)]
    shown += [checkout.fastci("record").output, checkout.plan().output]
    assert not leaks(given + loaded + in_file[-200:], "".join(shown))
    assert "401 for ***" in ran.comment
    assert ran.tests["test_compares[${SERVICE_TOKEN}]"]["command"].endswith(
        "test_a.py::test_compares"
    )
