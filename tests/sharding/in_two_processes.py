"""One of two processes that share a mesh. `test_sharding.py` gives it an address and a rank."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

import helion_pallas as hp
from tests.sharding.on_eight_devices import (
    assert_close,
    make_mesh,
    run_sharded_by_key,
    run_sharded_by_sequence,
)


def main(address, rank):
    # By default, collectives bind to the address that the hostname resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)
    mesh = make_mesh(4)
    replicated = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
    for actual, expected in (run_sharded_by_sequence(mesh), run_sharded_by_key(mesh, causal=True)):
        assert_close(replicated(actual), expected)
    assert hp.on_host(jax.device_put(np.arange(4), jax.NamedSharding(mesh, jax.P("x")))) is None
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
