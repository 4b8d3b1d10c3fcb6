"""The target that "auto" selects for arrays that are traced for a TPU."""

import jax
import pytest

import helion_pallas as hp
from helion_pallas.chips import CHIPS
from helion_pallas.runtime.target import Target, resolve_target


def resolve_on_device(target, device_kind):
    device = jax.sharding.AbstractDevice(device_kind, num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    targets = []
    with jax.sharding.use_abstract_mesh(mesh):
        jax.eval_shape(lambda x: targets.append(resolve_target(target, [x])), 0.0)
    return targets[0]


def test_auto_selects_pallas_on_a_supported_tpu():
    assert resolve_on_device("auto", "TPU v6 lite") == Target(CHIPS["v6e"])


def test_auto_selects_xla_and_warns_on_any_other_tpu():
    with pytest.warns(hp.PerformanceWarning, match="'xla' target") as warnings:
        assert resolve_on_device("auto", "TPU v4") == Target(None)
    assert warnings[0].filename == __file__


def test_tpu_is_rejected_on_any_other_tpu():
    with pytest.raises(ValueError, match="needs one of"):
        resolve_on_device("tpu", "TPU v4")
