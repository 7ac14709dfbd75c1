def dept_config(**changes):
    """A config as DePT's get_config gives it. A change's name is its dotted key, with __ for the dots."""
    config = {
        "gpu_ids": [0, 1],
        "mode": "b2n",
        "data": {"root": "/data", "datasets_base_to_new": ["dtd"], "datasets_cross_dataset": ["imagenet", "dtd"]},
        "train": {"trainer": "CoOp", "cfg": "vit", "seeds": [1], "loadep": -1, "shots": 16, "opts": []},
        "grid_search": {"enable": False},
        "output": {"root": "outputs/coop", "result": "results/coop", "remove_dirs": ["root"]},
    }
    for name, value in changes.items():
        section, _, key = name.rpartition("__")
        (config[section] if section else config)[key] = value
    return config


def search(mode="grid", **values):
    params = [{"name": f"OPTIM.{alias.upper()}", "alias": alias, "values": each} for alias, each in values.items()]
    return {"enable": True, "mode": mode, "params": params}
