"""Whose credentials S3 gets, and at which address. botocore says what the same settings mean."""

import json
import os
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import botocore.session
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from support import eventually, has_ended, run, write
from support.remote import FILE, cat, one_file, refusal
from support.servers.bucket import KEY, SECRET
from support.servers.tunnel import Tunnel
from support.servers.web import Reply

SOURCE = f"s3://models/{FILE}"
ARN = "arn:aws:iam::123456789012:role/"


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = {SECRET}\n"


def key_in(request):
    found = re.search(r"Credential=([^/]+)/", request.headers.get("authorization", ""))
    return found and found[1]


def issued(key, seconds=3600):
    end = (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"AccessKeyId": key, "SecretAccessKey": SECRET, "Expiration": end}


def role_of_container(key="CONTAINER", seconds=3600):
    return Reply(200, body=json.dumps(issued(key, seconds) | {"Token": "t"}).encode())


def sts(request):
    """The key of a role tells who has assumed it."""
    form = request.query | dict(parse_qsl(request.body.decode()))
    action, role = form["Action"], form["RoleArn"].removeprefix(ARN)
    if role == "denied":
        error = "<Error><Code>AccessDenied</Code><Message>not for you</Message></Error>"
        return Reply(403, body=f"<ErrorResponse>{error}</ErrorResponse>".encode())
    parts = [role, form.get("WebIdentityToken") or key_in(request), form.get("ExternalId", "")]
    fields = issued("_".join(parts).ljust(16, "_")) | {"SessionToken": "t"}
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    result = f"<{action}Result><Credentials>{inner}</Credentials></{action}Result>"
    return Reply(200, body=f"<{action}Response>{result}</{action}Response>".encode())


@pytest.fixture
def settle(bucket, web, tmp, monkeypatch):
    """Writes the settings, on a machine where a container's role is always to be had."""
    web.tamper = lambda request, reply: (
        role_of_container() if request.path == "/role" else sts(request)
    )
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp))
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{web.url}/role")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", web.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.chdir(tmp)
    write(tmp / "token", b"of-the-pod")
    printed = json.dumps({"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": SECRET})
    write(tmp / "issue", f"#!/bin/sh\nprintf '{printed}' \"$1\"\n".encode()).chmod(0o755)

    def settle(config="", credentials="", **variables):
        write(tmp / "aws-config", config.encode())
        write(tmp / "aws-credentials", credentials.encode())
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)

    return settle


def default(*lines, **more):
    return {"config": "\n".join(["[default]", *lines])} | more


TWO = f"[default]\n{keys('PERSONAL')}[work]\n{keys('WORK')}[play]\n{keys('PLAY')}"
ROLE = f"role_arn = {ARN}reader"
WEB = {"WEB_IDENTITY_TOKEN_FILE": "token", "ROLE_ARN": f"{ARN}pod"}
IN_VARIABLES = {"ACCESS_KEY_ID": "VARIABLE", "SECRET_ACCESS_KEY": SECRET}

WORKING = {
    "nothing but the container": {},
    "a profile without keys": {"config": "[profile p]\nregion = eu-west-1", "PROFILE": "p"},
    "variables first": {"credentials": TWO, "PROFILE": "work", **IN_VARIABLES},
    "AWS_DEFAULT_PROFILE": {"credentials": TWO, "DEFAULT_PROFILE": "work"},
    "both variables": {"credentials": TWO, "DEFAULT_PROFILE": "work", "PROFILE": "play"},
    "[profile default]": {"config": f"[profile default]\n{keys('A')}"},
    "the later default": {"config": f"[profile default]\n{keys('A')}[default]\n{keys('B')}"},
    "a quoted name": {"config": f"[profile  'a b'] ; x\n{keys('A')}", "PROFILE": "a b"},
    "capitals": {"credentials": f"[default]\n{keys('A').upper()}"},
    "colons and comments": default("# x", " aws_access_key_id: A", "", " aws_secret_access_key:b"),
    "[DEFAULT]": {"credentials": f"[DEFAULT]\n{keys('A')}[default]\n"},
    "keys of a service": default("s3 =", "  aws_access_key_id = A", "  aws_secret_access_key = b"),
    "the credentials file first": default(keys("A"), credentials=TWO),
    "a process": default("credential_process = ./issue A", keys("B")),
    "keys before a process": default("credential_process = false", credentials=TWO),
    "a process among the keys": {"credentials": "[default]\ncredential_process = ./issue A"},
    "single quotes": default("credential_process = sh -c './issue \"A\"'"),
    "a web identity": {"credentials": TWO, **WEB},
    "a profile's web identity": default(ROLE, "web_identity_token_file = token"),
    "a role": default(ROLE, "source_profile = work", "external_id = id", credentials=TWO, **WEB),
    "a role with its own keys": default(ROLE, "source_profile = default", credentials=TWO),
    "a role of a role of a process": default(
        ROLE,
        "source_profile = a",
        f"[profile a]\nrole_arn = {ARN}a\nsource_profile = b",
        "[profile b]\ncredential_process = ./issue B",
    ),
    "a variable in a file's name": {
        "credentials": TWO,
        "SHARED_CREDENTIALS_FILE": "$HOME/aws-credentials",
    },
    "old line endings": {"credentials": f"# mine\n[default]\n{keys('A')}".replace("\n", "\r")},
    "blanks in a title": {"config": f"[ default ]\n{keys('A')}"},
    "an empty token file": default("web_identity_token_file =", keys("A")),
    "a role of the container": default(ROLE, "credential_source = EcsContainer"),
}

# Each with what is said.
FAILING = {
    "a mistyped profile": ({"credentials": TWO, "PROFILE": "wrok"}, '"wrok", which does not'),
    "an empty profile": ({"credentials": TWO, "PROFILE": ""}, "which does not"),
    "the same, beside keys": ({"DEFAULT_PROFILE": "wrok", **IN_VARIABLES}, "AWS_DEFAULT_PROFILE"),
    "half of the variables": ({"ACCESS_KEY_ID": "A"}, "AWS_SECRET_ACCESS_KEY"),
    "half of the keys": ({"credentials": "[default]\naws_access_key_id = A"}, "lacks"),
    "no section": ({"credentials": keys("A")}, "line 1 of"),
    "a stray line": (default(SECRET), "line 2 of"),
    "a section twice": ({"credentials": TWO + TWO}, "repeats"),
    "a process that fails": (default(f"credential_process = sh -c 'false {SECRET}'"), "status 1"),
    "no such process": (default("credential_process = ./absent"), "cannot run"),
    "a process without keys": (default(f"credential_process = echo '\"{SECRET}\"'"), "JSON"),
    "an open quote": (default("credential_process = ./issue 'A"), "quote"),
    "no token file": (WEB | {"WEB_IDENTITY_TOKEN_FILE": "absent"}, "absent"),
    "no role for the token": ({"WEB_IDENTITY_TOKEN_FILE": "token"}, "AWS_ROLE_ARN"),
    "a token that is refused": (WEB | {"ROLE_ARN": f"{ARN}denied"}, "not for you"),
    "a role that is refused": (
        default(f"role_arn = {ARN}denied", "source_profile = work", credentials=TWO),
        "gives no credentials",
    ),
    "a role from nowhere": (default(ROLE), "source_profile"),
    "a role from no profile": (default(ROLE, "source_profile = absent"), "does not exist"),
    "a role from no keys": (default(ROLE, "source_profile = a", "[profile a]"), "no credentials"),
    "a role from itself": (default(ROLE, "source_profile = default"), "leads back"),
    "a role from no variables": (default(ROLE, "credential_source = Environment"), "Environment"),
    "half of a single sign-on": (default("sso_account_id = 1"), "aws sso login"),
    "no token for the container": ({"CONTAINER_AUTHORIZATION_TOKEN_FILE": "absent"}, "absent"),
}


def key_of_botocore():
    return botocore.session.Session().get_credentials().get_frozen_credentials().access_key


@pytest.mark.parametrize("case", WORKING)
def test_the_identity_is_botocores(bucket, settle, case):
    settle(**WORKING[case])
    done = run("info", SOURCE, code=1)
    assert {key_in(request) for request in bucket.requests} == {key_of_botocore()}, done.stderr


@pytest.mark.parametrize("case", FAILING)
def test_no_other_identity_stands_in_for_one_that_fails(bucket, web, settle, case):
    settings, said = FAILING[case]
    settle(**settings)
    assert SECRET not in refusal("s3://public", said)
    assert not bucket.requests
    assert "/role" not in [request.path for request in web.requests]
    with pytest.raises((BotoCoreError, ClientError, OSError, ValueError, AttributeError)):
        key_of_botocore()


@pytest.mark.parametrize("status", [403, 404, 500])
def test_a_container_that_refuses_is_not_taken_for_none(bucket, web, settle, status):
    settle(CONTAINER_AUTHORIZATION_TOKEN="of-the-task")
    web.tamper = lambda request, reply: Reply(status, body=repr(request.headers).encode())
    assert "of-the-task" not in refusal("s3://public", "container's role", str(status))
    assert not bucket.requests


@pytest.mark.parametrize("case", ["nothing but the container", "a web identity", "a role"])
def test_a_credential_service_is_tried_again(bucket, web, settle, case):
    settle(**WORKING[case])
    expected, answer = key_of_botocore(), web.tamper
    web.take()
    web.tamper = lambda request, reply: answer(request, reply) if web.requests[1:] else Reply(500)
    run("info", SOURCE, code=1)
    assert key_in(bucket.requests[0]) == expected


def test_credentials_serve_for_as_long_as_their_renewal_fails(bucket, web, settle, mount):
    w = one_file(bucket.folder / "models", mebibytes=64)
    web.tamper = lambda request, reply: role_of_container(KEY, seconds=110)
    mounted, rows = mount(SOURCE), iter(range(0, len(w), 32))

    def read_and_see_if(has_happened):
        row = next(rows)
        assert (mounted / f"slices/w/{row}").read_bytes() == w[row].tobytes()
        return has_happened()

    web.tamper = lambda request, reply: Reply(500)
    web.take()
    eventually(lambda: read_and_see_if(lambda: web.requests))
    renewed = json.dumps(issued(KEY) | {"Token": "renewed"}).encode()
    web.tamper = lambda request, reply: Reply(200, body=renewed)
    eventually(lambda: read_and_see_if(lambda: "renewed" in bucket.requests[-1].headers.values()))


def test_keys_that_vanish_are_not_replaced_by_the_container(bucket, web, settle, mount):
    one_file(bucket.folder / "models", mebibytes=2)
    settle(credentials=f"[default]\n{keys(KEY)}")
    mounted = mount(SOURCE)
    settle()
    bucket.tamper = lambda request, reply: Reply(403)
    for _ in range(2):
        with pytest.raises(OSError, match=r"Permission denied|Input/output"):
            (mounted / "tensors/w").read_bytes()
    assert not web.requests


def test_a_process_that_never_ends_is_ended(settle, tmp):
    settle(**default("credential_process = sh -c 'sleep 1000 & echo $! > child; wait'"))
    environment = os.environ | {"SAFETFS_PATIENCE": "1"}
    done = run("info", SOURCE, code=1, env=environment, start_new_session=True)
    assert "had not ended after 2 s\nhint: " in done.stderr
    eventually(lambda: has_ended(int((tmp / "child").read_text())))


def test_a_process_may_leave_an_agent_behind(bucket, settle, tmp):
    w = one_file(bucket.folder / "models", mebibytes=1)
    agent = "while test -e token; do sleep 0.1; done &"
    settle(**default(f"credential_process = sh -c '{agent} ./issue {KEY}'"))
    try:
        assert cat(SOURCE) == w.tobytes()
    finally:
        (tmp / "token").unlink()


def test_aws_login_is_left_to_the_aws_command(bucket, settle, tmp, monkeypatch):
    w = one_file(bucket.folder / "models", mebibytes=1)
    settle(**default("login_session = arn:aws:iam::123456789012:user/me"))
    monkeypatch.setenv("PATH", str(tmp / "bin"))
    refusal(SOURCE, 'cannot run "aws"', "aws login")
    write(tmp / "bin/aws", f'#!/bin/sh\necho "$@" > asked\n./issue {KEY}\n'.encode()).chmod(0o755)
    assert cat(SOURCE) == w.tobytes()
    asked = (tmp / "asked").read_text()
    assert asked == "configure export-credentials --profile default --format process\n"


def test_an_empty_variable_means_no_file(bucket, settle, tmp):
    settle(SHARED_CREDENTIALS_FILE="")
    write(tmp / ".aws/credentials", TWO.encode())
    run("info", SOURCE, code=1)
    assert key_in(bucket.requests[0]) == key_of_botocore() == "CONTAINER"


def test_keys_in_boto_s_file_are_not_passed_over(bucket, settle, tmp):
    settle()
    write(tmp / ".boto", f"[Credentials]\n{keys('OLD')}".encode())
    assert key_of_botocore() == "OLD"
    refusal(SOURCE, ".boto has AWS keys")
    assert not bucket.requests


def test_a_secret_in_place_of_a_program_is_not_repeated(settle):
    settle(**default(f"credential_process = TOKEN={SECRET} ./issue"))
    assert SECRET not in refusal(SOURCE, 'cannot run "TOKEN="')


def test_a_role_that_needs_a_code_is_refused(settle):
    settle(**default(ROLE, "source_profile = work", "mfa_serial = 1", credentials=TWO))
    refusal(SOURCE, "mfa_serial", "export-credentials")


@pytest.mark.parametrize(
    ("endpoint", "style", "name"),
    [
        ("https://store.invalid", "virtual", "models"),
        ("https://store.invalid", "virtual", "my.models"),
        ("https://store.invalid", "auto", "models"),
        ("https://127.0.0.1:1", "virtual", "models"),
        (None, "auto", "models"),
        (None, "auto", "my.models"),
        (None, "path", "models"),
    ],
)
def test_the_address_is_botocores(settle, tmp, monkeypatch, endpoint, style, name):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    lines = [f"s3 =\n    addressing_style = {style}", "region = eu-west-1", keys(KEY)]
    settle(**default(*lines, f"endpoint_url = {endpoint}" if endpoint else ""))

    class BuiltError(Exception):
        pass

    def stop(request, **_):
        raise BuiltError(request.url)

    client = botocore.session.Session().create_client("s3")
    client.meta.events.register("before-send", stop)
    with pytest.raises(BuiltError) as built:
        client.get_object(Bucket=name, Key=FILE)
    expected = str(built.value)
    with Tunnel(tmp, re.split("[/:]+", expected)[1]) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(proxy.issuer))
        run("info", f"s3://{name}/{FILE}", code=1)
        request = proxy.requests[0]
    assert f"https://{request.headers['host']}{request.target}" == expected
