"""Sums across a team, whose pattern of shuffles differs with the number of values and of warps."""

import pytest
import torch

from cobnut._inference.engines.teams import Team
from cobnut._runtime import open_target
from tests.devices import needs_cuda

COUNTS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32)
KERNEL = """
template <int COUNT> FUNCTION void both(const wide *in, wide *&out, wide *exchange) {
    wide sums[COUNT], largest[COUNT];
    for (int k = 0; k < COUNT; k++) sums[k] = largest[k] = in[k * LANES + LANE];
    TEAM_REDUCE(SUM, sums, COUNT, exchange);
    TEAM_REDUCE(MAXIMUM, largest, COUNT, exchange);
    for (int k = 0; k < COUNT; k++, out += 2 * LANES) out[LANE] = sums[k], out[LANES + LANE] = largest[k];
}
KERNEL(run, const wide *in, wide *out) {
#if BLOCKS == 1
    SHARED_ARRAY(wide, exchange, EXCHANGE_SIZE);
#else
    wide *exchange = join_team(0);
#endif
    CALLS
}"""


@needs_cuda
@pytest.mark.parametrize("lanes, blocks", [(32, 1), (64, 1), (128, 1), (512, 1), (64, 2), (256, 8)])
def test_every_lane_gets_the_same_totals(lanes, blocks):
    team = Team(lanes, blocks, is_cluster=blocks > 1)
    values = torch.randn(32, team.lanes, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).cuda()
    target, got = open_target(values.device), values.new_full((sum(COUNTS), 2, team.lanes), torch.nan)
    if blocks > target.largest_cluster:
        pytest.skip("this GPU has no clusters")
    calls = " ".join(f"both<{count}>(in, out, exchange);" for count in COUNTS)
    team.load(target, torch.float64, KERNEL.replace("CALLS", calls), "run", 1)[0](values, got)
    expected = torch.cat([torch.stack([values.sum(1), values.amax(1)], 1)[:count] for count in COUNTS])
    torch.testing.assert_close(got[..., 0], expected, rtol=1e-13, atol=1e-13)
    assert (got == got[..., :1]).all()
