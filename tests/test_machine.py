import jax
import pytest

import jaxdnn


def test_devices_are_jaxs_gpus():
    gpus = [d for d in jax.local_devices() if d.platform == "gpu"]
    assert [(d.id, d.name) for d in jaxdnn.devices()] == [(d.id, d.device_kind) for d in gpus]


def test_info_has_the_versions():
    info = jaxdnn.info()
    assert (info["jaxdnn"], info["jax"]) == (jaxdnn.__version__, jax.__version__)
    assert {"cuda", "cudnn", "driver"} <= info.keys()


@pytest.mark.gpu
def test_a_gpu_is_described():
    device, info = jaxdnn.devices()[0], jaxdnn.info()
    assert device.compute_capability >= (8, 0) and device.id not in device.peers
    assert device.memory >= jax.local_devices()[0].memory_stats()["bytes_limit"]
    assert info["cudnn"].startswith("9.") and float(info["driver"]) >= 12
