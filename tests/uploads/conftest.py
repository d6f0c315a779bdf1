import pytest
from support.servers import real
from support.servers.hub_uploads import WritableHub
from support.servers.relay import Relay
from support.uploads import InBucket, OnHub


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not real.program("weed"):
        pytest.skip("needs SeaweedFS, which scripts/setup.sh installs if there is micromamba")
    with real.s3(tmp_path_factory.mktemp("seaweed")) as store:
        yield store


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with real.azurite(tmp_path_factory.mktemp("azurite")) as store:
        yield store


@pytest.fixture(autouse=True)
def usual_patience(isolated_env, monkeypatch):
    """A real server on a busy machine can take seconds to answer."""
    monkeypatch.delenv("SAFETFS_PATIENCE")


@pytest.fixture
def s3(seaweed, isolated_env, monkeypatch):
    with Relay(seaweed.url) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        yield InBucket("s3", seaweed, relay)


@pytest.fixture
def az(azurite, isolated_env, monkeypatch):
    with Relay(azurite.url) as relay:
        login = f"AccountName={real.AZURE_ACCOUNT};AccountKey={real.AZURE_KEY}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"{login};BlobEndpoint={relay.url}")
        yield InBucket("az", azurite, relay)


@pytest.fixture
def hf(tmp, isolated_env, monkeypatch):
    with WritableHub(tmp / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        yield OnHub(hub)


@pytest.fixture(params=["s3", "az"])
def in_bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "az", "hf"])
def out(request):
    return request.getfixturevalue(request.param)
