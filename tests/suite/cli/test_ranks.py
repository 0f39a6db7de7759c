"""How the commands read the shadows of a job with several ranks."""

import pytest
import torch

from greenproof.cli import main
from greenproof.dashboard import shadowed
from greenproof.shadow import Shadow


def test_the_dashboard_misses_no_shadow_for_its_folders_name(tmp_path):
    set_aside = "rank-0/last-whole-run"
    for place in f"job/{set_aside}", "own", "own/process-1", f"own/{set_aside}":
        with Shadow("cpu", out=tmp_path / place):
            torch.ones(3).exp()
    assert {folder.name: point.outcome for point, folder in shadowed.points(tmp_path)} == {
        "job": "no result",
        "own": "incomplete",
        "process-1": "passed",
    }


def test_rejudge_misses_no_rank_that_did_not_start(tmp_path):
    for place, code in (".", 0), ("rank-0/last-whole-run", 4):
        with Shadow("cpu", out=tmp_path / place, keep_calls=True):
            torch.ones(3).exp()
        assert main(["rejudge", str(tmp_path)]) == code


@pytest.mark.parametrize("place", ["rank-1", "rank-8/rank-1", "rank-4/rank-1"])
def test_a_block_in_a_ranks_folder_counts_without_a_process_group(tmp_path, place):
    for each in {".", "rank-8"}:
        with Shadow("cpu", out=tmp_path / each):
            torch.ones(3).exp()
    with Shadow("cpu", out=tmp_path / place):
        torch.ones(3, 3).geqrf()
    assert main(["show", str(tmp_path)]) == 4
    assert [point.outcome for point, _ in shadowed.points(tmp_path)] == ["incomplete"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_reader_passes_a_job_whose_rank_is_absent_or_idle(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        with Shadow("cpu", out=tmp_path / f"rank-{rank}"):
            rank or torch.ones(3).exp()
    assert main(["show", str(tmp_path)]) == 4
    assert [point.outcome for point, _ in shadowed.points(tmp_path)] == ["incomplete"]


@pytest.mark.parametrize(("tasks", "expected"), [("2", (3, 4)), ("8", (1, 8))])
def test_a_blocks_rank_is_that_in_the_larger_job(monkeypatch, tasks, expected):
    monkeypatch.setenv("SLURM_PROCID", "1"), monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
    for name, value in {"is_initialized": True, "get_rank": 3, "get_world_size": 4}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with Shadow("cpu") as seen:
        monkeypatch.delenv("SLURM_PROCID")
    assert (seen.result.rank.index, seen.result.rank.world_size) == expected


def test_pack_keeps_a_whole_job_from_one_that_lacks_a_rank(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for job, ranks, code in ("whole", "01", 0), ("half", "0", 2):
        for rank in ranks:
            monkeypatch.setenv("RANK", rank)
            with Shadow("cpu", out=tmp_path / job / f"rank-{rank}"):
                torch.ones(3).exp()
        assert main(["pack", str(tmp_path / job), f"--out={tmp_path}/job.zip"]) == code
    assert main(["pack", f"{tmp_path}/half/rank-0", f"--out={tmp_path}/job.zip"]) == 2
    assert capsys.readouterr().err.count("does not repeat") == 2
    assert main(["pack", f"{tmp_path}/half/rank-0", f"--out={tmp_path}/one.zip"]) == 0
    assert "rank 0 of 2, without the others" in capsys.readouterr().out
    assert main(["pack", f"{tmp_path}/whole/rank-1", f"--out={tmp_path}/one.zip"]) == 2
    assert "does not repeat" in capsys.readouterr().err
