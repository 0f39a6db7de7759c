"""The jobs of a CI run, as the outputs of a GitHub Actions step."""

import json

from greenproof.containers.matrix import Matrix

_HOSTED_RUNNER = "ubuntu-24.04"


def outputs(matrix: Matrix, requested: str, trusted: bool) -> str:
    """An untrusted run gets no self-hosted job, and so is not required to have one."""
    always = [name for name, target in matrix.targets.items() if target.ci == "always"]
    hosted: list[dict[str, str]] = []
    accelerators: list[dict[str, str]] = []
    runners, required = {"cpu": [_HOSTED_RUNNER]}, list[str]()
    for name in dict.fromkeys([*always, *requested.lower().replace(",", " ").split()]):
        target, images = matrix.find(name)
        options = ["--profile", target.ci_profile, *(["--container"] if images else [])]
        options += [] if name == target.name else ["--image", name]
        options += ["--baseline", target.ci_baseline] if target.ci_baseline else []
        job = {"name": name, "target": target.name, "options": " ".join(options)}
        if target.ci != "self-hosted":
            hosted.append(job)
        elif trusted:
            accelerators.append(job)
            runners.setdefault(target.name, ["self-hosted", f"greenproof-{name}"])
        else:
            continue
        if not target.ci_baseline:  # or its own job is its gate, whatever the verdict
            required += target.devices
    timed = [{"target": target, "runner": labels} for target, labels in runners.items()]
    return (
        f"hosted={json.dumps(hosted)}\naccelerators={json.dumps(accelerators)}\n"
        f"timed={json.dumps(timed)}\nrequired={' '.join(dict.fromkeys(required))}"
    )
