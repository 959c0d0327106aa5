import pytest

from tests.kubernetes.control_plane import CHART, NAMESPACE, ControlPlane

VALUES = "--set=temporal.address=127.0.0.1:1,store=s3://bucket,webhook.enabled=true"


@pytest.fixture(scope="package")
def kubernetes(tmp_path_factory):
    """With the chart installed. Helm would wait for the migration's pod, so that hook is left out."""
    kubernetes = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        kubernetes.start()
        kubernetes.namespace(NAMESPACE)
        kubernetes.helm("install", "ranksnap", CHART, "--no-hooks", VALUES)
        yield kubernetes
    finally:
        kubernetes.stop()
