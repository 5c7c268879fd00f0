# type: ignore
"""TRANSITION: see weights.py."""


def keep(config):
    from flatgrpo.runs import weights

    weights.snapshot_bases(config)


def resolved(config):
    from flatgrpo.runs import weights

    return weights.with_snapshots(config)
