import pytest
import torch
from support.peft_models import adapt, llama
from transformers import AutoModelForCausalLM as Causal


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def pair(tmp):
    """A base, and a plain adapter for it."""
    base = llama(tmp)
    return base, adapt(Causal.from_pretrained(base), tmp / "adapter")
