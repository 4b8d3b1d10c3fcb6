"""Rewrites of the IR, one in each module. `helion_pallas.pipelines` orders them."""
