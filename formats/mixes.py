"""Which type each tensor gets when a model is quantized. The mixtures are those that llama.cpp's labels name."""

import re

from ..graph import dtypes
from ..graph.dtypes import DTYPES, DType
from ..graph.record import record
from ..graph.types import TensorType

_FALLBACKS = {dtypes.Q4_K: dtypes.Q5_0, dtypes.Q5_K: dtypes.Q5_1, dtypes.Q6_K: dtypes.Q8_0}
_FALLBACKS |= dict.fromkeys((dtypes.Q1_0, dtypes.Q2_0), dtypes.Q4_0)
"""For rows that are not whole blocks."""
_KEPT_AS_F32 = re.compile(
    r"_norm\.|ffn_gate_inp(_shexp)?\.|position_embd\.|ssm_(a$|d$|conv1d)|shortconv\.conv\.|\.bias$"
    r"|_(conv|clip|res_query|rel_bias)\.weight|\.loop_|^token_types\.|^cls\."
)
_IN_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.(\w+)\.weight")
_VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate")
_LAYERS_OF_70B = 80


@record
class Mix:
    label: str
    """Such as `q4_k_m` or `f16`."""
    layers: int
    tied: bool
    """The embedding serves as the output matrix."""
    experts: int = 0

    def type_of(self, name: str, tensor: TensorType) -> DType:
        if tensor.dtype == dtypes.I32:
            return dtypes.I32
        if len(tensor.shape) < 2 or _KEPT_AS_F32.search(name):
            return dtypes.F32
        dtype, width = self._preferred(name), tensor.bounds[-1]
        if name == "per_layer_model_proj.weight" and dtype.quantized:
            return tensor.dtype  # its error would reach every layer
        if tensor.dtype == dtypes.MXFP4 and dtype.quantized and "_exps." in name:
            return dtypes.MXFP4  # every other type would be larger, and no more exact
        if width % dtype.block_values:
            dtype = _FALLBACKS.get(dtype, dtype)
        return dtypes.F16 if width % dtype.block_values else dtype

    def _preferred(self, name: str) -> DType:
        usual = DTYPES[self.label.removesuffix("_m")]
        if usual in (*dtypes.FLOATS, dtypes.Q8_0):
            return usual
        if name.endswith("token_embd.weight") if self.tied else name == "output.weight":
            return dtypes.Q6_K
        if name == "token_embd.weight" and usual == dtypes.Q2_0:
            return dtypes.Q4_K
        in_block = _IN_BLOCK.fullmatch(name)
        return (in_block and self._raised(int(in_block[1]), in_block[2], usual)) or usual

    def _raised(self, layer: int, matrix: str, usual: DType) -> DType | None:
        """More bits, where they cost little or help much."""
        if self.experts == 8 and matrix in ("attn_k", *_VALUES):
            return dtypes.Q8_0
        if self.experts == 8 and matrix == "attn_output" and usual == dtypes.Q4_K:
            return dtypes.Q5_K
        if not self.label.endswith("_m"):
            return None
        eighth = self.layers // 8
        sensitive_layer = layer < eighth or layer >= 7 * self.layers // 8 or (layer - eighth) % 3 == 2
        if sensitive_layer and (matrix in _VALUES or matrix.startswith("ffn_down")):
            return dtypes.Q6_K
        return dtypes.Q5_K if matrix in _VALUES and self.layers == _LAYERS_OF_70B else None
