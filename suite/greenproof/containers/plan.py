"""The jobs of a CI run, as the outputs of a GitHub Actions step."""

import json

from greenproof.containers.matrix import Matrix


def outputs(matrix: Matrix, requested: str, trusted: bool) -> str:
    """An untrusted run gets no self-hosted job, and so is not required to have one."""
    always = [name for name, target in matrix.targets.items() if target.ci == "always"]
    jobs: dict[str, list[dict[str, str]]] = {"hosted": [], "accelerators": [], "timed": []}
    required: list[str] = []
    for name in dict.fromkeys([*always, *requested.lower().replace(",", " ").split()]):
        target, images = matrix.find(name)
        is_hosted = target.ci != "self-hosted"
        if not (is_hosted or trusted):
            continue
        options = ["--profile", target.ci_profile, *(["--container"] if images else [])]
        options += [] if name == target.name else ["--image", name]
        job = {"name": name, "target": target.name, "options": " ".join(options)}
        jobs["hosted" if is_hosted else "accelerators"].append(job)
        required += target.devices
        if not (is_hosted or any(each["target"] == target.name for each in jobs["timed"])):
            jobs["timed"].append(job)
    lines = [f"{kind}={json.dumps(listed)}" for kind, listed in jobs.items()]
    return "\n".join([*lines, f"required={' '.join(dict.fromkeys(required))}"])
