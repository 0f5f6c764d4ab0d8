import pytest
import torch
from torch.utils._pytree import tree_map

import gatework as gw
from tests.layers.reference_loop import assert_fused_matches_loop
from tests.layers.user_cells import USER_CELLS, I


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("name", USER_CELLS)
def test_recurrent_fuses_user_cell_and_matches_loop(name):
    layer, x = gw.Recurrent(USER_CELLS[name]()), torch.randn(5, 4, I)
    assert_fused_matches_loop(layer, x)
    assert_fused_matches_loop(layer, x, tree_map(torch.rand_like, layer(x)[1]))
