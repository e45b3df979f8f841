"""Drop-ins for torch.nn's Transformer modules: the same arguments, attributes and `state_dict` keys."""

from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.layers import TransformerDecoderLayer, TransformerEncoderLayer
from fusedformer.nn.transformer import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
