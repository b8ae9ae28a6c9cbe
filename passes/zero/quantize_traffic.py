"""ZeRO++: gathers and reductions travel as int8 blocks, and are summed in fp32."""

from torch.fx import Graph

from zfx.ir import ops
from zfx.ir.graph import annotate, find_on_buckets
from zfx.ir.pass_spec import Property, declare
from zfx.ir.setting import Setting
from zfx.ir.traffic import is_to_be_quantized


@declare(needs=Property.AVERAGED, gives=Property.QUANTIZED)
def quantize_traffic(graph: Graph, setting: Setting) -> Graph:
    for node in find_on_buckets(graph, ops.all_gather, *ops.REDUCTIONS):
        annotate(node, quantized=is_to_be_quantized(node, setting))
    return graph
