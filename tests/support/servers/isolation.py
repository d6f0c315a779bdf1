"""An environment in which no real credentials are found, and no real cloud is contacted."""

import os
from pathlib import Path

from .bucket import KEY, SECRET

PREFIXES = (
    "ARM_",
    "AWS_",
    "AZURE_",
    "AZBLOB_",
    "BOTO_",
    "CLOUDSDK_",
    "GOOGLE_",
    "GCE_",
    "HF_",
    "HUGGING",
    "SAFETFS_",
    "STORAGE_EMULATOR_",
    "TRANSFORMERS_OFFLINE",
)
NOWHERE = "127.0.0.1:1"
#: Every test has these, so that a stray address reaches no bucket and no metadata service.
NO_CLOUD = {
    "AWS_ENDPOINT_URL": f"http://{NOWHERE}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{NOWHERE}",
    "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": f"http://{NOWHERE}",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": NOWHERE,
    "AZURE_IMDS_ENDPOINT": f"http://{NOWHERE}",
}


def isolated(folder: Path) -> dict[str, str]:
    """The whole environment. Every cache and every file of settings is in `folder`."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(PREFIXES) and not name.lower().endswith("_proxy")
    }
    return (
        kept
        | NO_CLOUD
        | {
            "SAFETFS_CACHE": str(folder / "cache"),
            "HF_HOME": str(folder / "hf"),
            "HF_ENDPOINT": f"http://{NOWHERE}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_CONFIG_FILE": str(folder / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
            "CLOUDSDK_CONFIG": str(folder / "gcloud"),
            "AZURE_CONFIG_DIR": str(folder / "azure"),
            # With no secret at all, Azure's metadata address would be asked for one.
            "AZURE_STORAGE_SAS_TOKEN": "sig=unused",
        }
    )
