"""The clouds' settings, credentials and listings, against imitations."""

import base64
import hashlib
import json
import time
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from support import run, write
from support.remote import FILE, assert_whole_model, cat, one_file, refusal, sharded, write_all
from support.servers.bucket import KEY, SECRET, complaint
from support.servers.tunnel import Tunnel
from support.servers.web import Reply

SOURCE = f"s3://models/{FILE}"


@pytest.fixture
def w(bucket):
    return one_file(bucket.folder / "models", mebibytes=2).tobytes()


@pytest.fixture
def profile(bucket, tmp, monkeypatch):
    """Writes the settings of the profile `work`, which are then all that there is."""
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp))
    monkeypatch.setenv("AWS_PROFILE", "work")
    return lambda text: write(tmp / "aws-config", f"[profile work]\n{text}\n".encode())


def test_a_paged_listing_with_names_that_lead_outside(bucket, mount, tmp):
    files, bucket.page_size = sharded(), 2
    write_all(bucket.folder / "models/m", files)
    one_file(bucket.folder / "models/m-other", mebibytes=1)
    bucket.extra_keys = ["m/", "m/../../up", "m//a", "m/./b", "m/sub folder", "m/" + "x" * 256]
    assert_whole_model(mount("s3://models/m"), files)
    run("convert", "s3://models/m/", tmp / "out")
    written = {str(path.relative_to(tmp / "out")) for path in (tmp / "out").rglob("*")}
    assert written == {*files, "sub folder"}


def test_a_listing_that_is_too_long_is_refused(bucket, w):
    entry = "<Contents><Key>m/{}</Key><Size>1</Size></Contents>"
    page = "".join(map(entry.format, range(50_001)))
    more = "<IsTruncated>true</IsTruncated><NextContinuationToken>+0=</NextContinuationToken>"
    page = f"<ListBucketResult>{more}{page}</ListBucketResult>"
    bucket.tamper = lambda request, reply: request.query and Reply(200, body=page.encode())
    refusal("s3://models/m", "more than 100000 files")
    assert len(bucket.requests) == 3


def test_refusals(bucket, w, monkeypatch):
    refusal("s3://absent/model", "s3://absent/model", "NoSuchBucket")
    refusal("s3://models/absent", "s3://models/absent", "NoSuchKey")
    refusal(SOURCE, "no credentials were sent", "aws configure", words=["--anonymous"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert "mistyped" not in refusal(SOURCE, SOURCE, "SignatureDoesNotMatch")


def test_a_file_needs_no_right_to_list(bucket, w):
    bucket.tamper = lambda request, reply: request.query and complaint(403, "AccessDenied")
    assert cat(SOURCE) == w
    refusal("s3://models/folder", "NoSuchKey", "may not be listed")
    refusal("s3://models/folder/", "AccessDenied", "list")


@pytest.mark.parametrize("is_asked", [True, False])
def test_a_public_bucket(bucket, profile, mount, monkeypatch, tmp, is_asked):
    w = one_file(bucket.folder / "public", mebibytes=1)
    profile(f"credential_process = touch {tmp}/looked")
    if not is_asked:
        monkeypatch.delenv("AWS_PROFILE")
    mounted = mount("s3://public", *["--anonymous"] * is_asked)
    assert (mounted / "tensors/w").read_bytes() == w.tobytes()
    assert (mounted / "tensors/w").stat().st_mode & 0o777 == 0o644
    assert not (tmp / "looked").exists()


@pytest.mark.parametrize("is_in_body", [False, True])
def test_the_buckets_region_is_learnt(bucket, w, is_in_body):
    bucket.region = "eu-west-3"
    body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>"
    bucket.tamper = lambda it, reply: is_in_body and reply.status == 400 and Reply(400, body=body)
    assert cat(SOURCE) == w
    assert sum("us-east-1" in request.headers["authorization"] for request in bucket.requests) == 1


def test_a_profile_with_its_own_keys_and_endpoint(bucket, w, profile, tmp, monkeypatch):
    refusal(SOURCE, 'profile "work"')
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    keys = f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    write(tmp / "aws-credentials", keys.encode())
    profile(f"endpoint_url = {bucket.url}/")
    assert cat(SOURCE) == w
    nowhere = "endpoint_url = http://127.0.0.1:1"
    services = f"[services own]\nsts =\n  {nowhere}\ns3 =\n  endpoint_url = {bucket.url}"
    profile(f"{nowhere}\nservices = own\n{services}")
    assert cat(SOURCE) == w


def test_credentials_that_expire_are_renewed(bucket, w, profile, mount, tmp):
    def issue(token):
        issued = {
            "Version": 1,
            "AccessKeyId": KEY,
            "SecretAccessKey": SECRET,
            "SessionToken": token,
        }
        write(tmp / "issued", json.dumps(issued).encode())

    issue("first")
    profile(f"credential_process = cat {tmp}/issued")
    mounted = mount(SOURCE)
    issue("second")
    bucket.region = "eu-west-3"
    expired = complaint(400, "ExpiredToken", **{"x-amz-bucket-region": bucket.region})
    bucket.tamper = lambda it, reply: it.headers["x-amz-security-token"] == "first" and expired
    assert (mounted / "tensors/w").read_bytes() == w
    (tmp / "issued").unlink()
    refusal(SOURCE, 'profile "work" gives no credentials')


def test_single_sign_on(bucket, w, web, profile, tmp, monkeypatch):
    profile(
        "sso_session = firm\nsso_account_id = 123456789012\nsso_role_name = Reader\n"
        "[sso-session firm]\nsso_region = us-east-1\nsso_start_url = https://firm.invalid/start"
    )
    monkeypatch.setenv("AWS_SSO_ENDPOINT", f"{web.url}/federation/credentials")
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", web.url)
    role = {"accessKeyId": KEY, "secretAccessKey": SECRET, "sessionToken": "of-the-role"}
    role["expiration"] = int(time.time() + 3600) * 1000
    web.tamper = lambda request, reply: Reply(
        200, body=json.dumps({"roleCredentials": role}).encode()
    )
    refusal(SOURCE, "aws sso login")
    login = Path(tmp, ".aws/sso/cache", hashlib.sha1(b"firm").hexdigest() + ".json")
    write(login, b'{"accessToken": "of-the-login", "expiresAt": "2001-01-01T00:00:00Z"}')
    assert "of-the-login" not in refusal(SOURCE, "aws sso login")
    write(login, b'{"accessToken": "of-the-login", "expiresAt": "2201-01-01T00:00:00Z"}')
    assert cat(SOURCE) == w
    (asked,) = web.take()
    assert asked.headers["x-amz-sso_bearer_token"] == "of-the-login"
    assert asked.query == {"account_id": "123456789012", "role_name": "Reader"}
    assert bucket.requests[-1].headers["x-amz-security-token"] == "of-the-role"

    config, grant = tmp / "aws-config", web.tamper
    config.write_text(config.read_text().replace("work", "default").replace("sso_role", "SSO_ROLE"))
    monkeypatch.delenv("AWS_PROFILE")
    web.tamper = lambda request, reply: grant(request, reply) if web.requests[1:] else Reply(500)
    assert cat(SOURCE) == w


def test_google_storage(bucket, mount, tmp, monkeypatch):
    files, bucket.token = sharded(), "of-google"
    write_all(bucket.folder / "models/m", files)
    write_all(bucket.folder / "public", files)
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{bucket.url}/storage/v1/")
    refusal("gs://models/m", "gcloud auth application-default login")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp / "absent.json"))
    refusal("gs://models/m", "absent.json")
    monkeypatch.setenv("CLOUDSDK_AUTH_ACCESS_TOKEN", bucket.token)
    assert_whole_model(mount("gs://models/m"), files)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bucket.url.removeprefix("http://"))
    bucket.take()
    assert_whole_model(mount("gs://public"), files)
    assert not any("authorization" in request.headers for request in bucket.take())


def test_a_google_service_account_signs_with_its_key(bucket, w, tmp, monkeypatch):
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "client_email": "a@b.invalid",
        "private_key": pem.decode(),
    }
    bucket.token, issued = "issued", b'{"access_token": "issued", "expires_in": 3600}'
    with Tunnel(tmp, "oauth2.googleapis.com") as google:
        google.tamper = lambda it, reply: Reply(200 if google.requests[1:] else 500, body=issued)
        for name, value in {
            "GOOGLE_APPLICATION_CREDENTIALS": write(tmp / "key.json", json.dumps(account).encode()),
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": bucket.url,
            "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE": google.issuer,
            "HTTPS_PROXY": google.url,
        }.items():
            monkeypatch.setenv(name, str(value))
        assert cat(f"gs://models/{FILE}") == w
        _, asked = google.take()
        google.tamper = lambda request, reply: Reply(400, body=b'{"error": "invalid_grant"}')
        bucket.take()
        refusal("gs://public", "key.json gives no credentials", "rejected")
        assert bucket.take() == []
    claims, _, signature = parse_qs(asked.body)[b"assertion"][0].rpartition(b".")
    signature = base64.urlsafe_b64decode(signature + b"==")
    key.public_key().verify(signature, claims, padding.PKCS1v15(), hashes.SHA256())
