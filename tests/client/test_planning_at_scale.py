"""The real coordinator plans a very large model, from layouts alone."""

import pytest

from bench import programs

DEEPSEEK_V3 = "--layers 61 --dense-layers 3 --experts 256 --heads 128 --vocabulary 129280"
FSDP2_ON_256 = "--trainer-ranks 256 --trainer-fsdp"
TP_16 = "--engine-ranks 16 --engine-tp 16 --engine-ep 1 --engine-etp 16"


@pytest.mark.long
@pytest.mark.timeout(900)
def test_deepseek_v3_is_planned_from_fsdp2_on_256_ranks_to_tensor_parallelism_of_16():
    """The program fails if a layout is refused, or if a rank's pieces do not add up to its shards."""
    found = programs.run("plan", *f"{DEEPSEEK_V3} {FSDP2_ON_256} {TP_16}".split(), row="S10", target="bench")
    assert found["parameters"] == pytest.approx(671e9, rel=1e-3)
    # Each engine rank takes a piece of every expert's down_proj from every trainer rank.
    assert found["most_rank_pieces"] > 58 * 256 * 256
    assert found["largest_engine_plan_bytes"] < 24 * found["most_rank_pieces"]
    assert found["peak_bytes"] < 8 * 2**30
