import hypothesis
import pytest
import torch
from entropy import seed_secret_draws

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded_secrets(request, monkeypatch):
    if not request.node.get_closest_marker("real_entropy"):
        seed_secret_draws(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def no_proxy_of_this_machine(monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
