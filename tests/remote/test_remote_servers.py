"""Other people's servers: nginx with TLS, an S3 that checks signatures, and Azurite."""

from datetime import UTC, datetime, timedelta

import pytest
from azure.storage.blob import generate_container_sas
from safetensors.numpy import save
from support import run, status
from support.remote import FILE, INDEX, assert_whole_model, cat, matrix, refusal, sharded, write_all
from support.servers import real

pytestmark = pytest.mark.slow

FOLDER = "models/a b+é"


def test_nginx(isolated_env, mount, tmp, monkeypatch):
    files = {name: data for name, data in sharded().items() if name.startswith("model")}
    write_all(tmp / "files", files)
    with real.nginx(tmp / "files", tmp) as (url, issuer):
        source = f"{url}/{INDEX}"
        refusal(source, source, "certificate", "SSL_CERT_FILE")
        monkeypatch.setenv("SSL_CERT_FILE", str(issuer))
        assert_whole_model(mount(source), files)
        refusal(source.replace("localhost", "127.0.0.1"), "certificate", "not valid for")
        refusal(f"{url}/plain/{FILE}", "without TLS")
        refusal(f"{url}/absent", "404")


def test_a_server_without_tls(web):
    refusal(web.url.replace("http", "https") + "/a", "127.0.0.1")


def check_store(store, scheme, mount):
    files, source = sharded(), f"{scheme}://{FOLDER}"
    for name, data in files.items():
        store.put(f"{FOLDER}/{name}", data)
    assert_whole_model(mount(source), files)
    assert_whole_model(mount(f"{source}/{INDEX}", "--cache-size=0"), files)
    refusal(f"{source}/absent", f"{source}/absent", "404")
    refusal(source, "no credentials were sent", words=["--anonymous"])

    # Large enough to be uploaded in parts.
    store.put(f"models/large/{FILE}", save({"w": matrix(0, 20)}))
    assert cat(f"{scheme}://models/large") == matrix(0, 20).tobytes()
    mounted = mount(f"{scheme}://models/large/", "--cache-size=0")
    store.put(f"models/large/{FILE}", save({"w": matrix(1, 20)}))
    with pytest.raises(OSError, match="Input/output"):
        (mounted / "tensors/w").read_bytes()
    assert cat(f"{scheme}://models/large/{FILE}") == matrix(1, 20).tobytes()
    return source


def test_s3(isolated_env, mount, tmp, monkeypatch):
    (tmp / "s3").mkdir()
    with real.s3(tmp / "s3") as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", store.url)
        source = check_store(store, "s3", mount)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
        refusal(source, "SignatureDoesNotMatch")


def test_azure(isolated_env, mount, tmp, monkeypatch):
    with real.azurite(tmp) as store:
        account = f"BlobEndpoint={store.url};AccountName={real.AZURE_ACCOUNT}"
        setting = "AZURE_STORAGE_CONNECTION_STRING"
        monkeypatch.setenv(setting, f"{account};AccountKey={real.AZURE_KEY};")
        source = check_store(store, "az", mount)
        store.put(f"{FOLDER}/empty directory/", b"")
        run("convert", source, tmp / "out")
        assert [path.name for path in (tmp / "out").glob("empty*")] == ["empty"]
        monkeypatch.setenv(setting, f"{account};AccountKey=d3Jvbmc=")
        refusal(source, "403")

        expiry = datetime.now(UTC) + timedelta(hours=1)
        signature = generate_container_sas(
            real.AZURE_ACCOUNT, "models", real.AZURE_KEY, permission="rl", expiry=expiry
        )
        mounted = mount(f"{source}?{signature}", "--cache-size=0")
        assert_whole_model(mounted, sharded())
        assert status(mounted)["sources"] == [source]
        monkeypatch.delenv(setting)
        monkeypatch.setenv("AZURE_STORAGE_SERVICE_ENDPOINT", store.url)
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"?{signature}")
        assert "sig=" not in run("cat", source, "index.json").stdout
