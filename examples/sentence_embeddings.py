"""Sentence embeddings from MiniLM's weights in a stock `nn.TransformerEncoder`, fused, beside the original model.

python examples/sentence_embeddings.py                  # the kernels: on a GPU, or slowly in Triton's interpreter
python examples/sentence_embeddings.py --backend auto   # the default choice, which also runs without Triton
"""

import os
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this as it is imported, which the imports below do.

import torch.nn.functional as F
import typer
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import fusedformer as ff

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A man is playing the guitar.",
    "Someone strums a few chords on an old acoustic instrument.",
    "Interest rates rose again.",
]
# Where each child of a torch.nn layer is in a BERT layer.
CHILDREN = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


def stock_encoder(bert: Any) -> nn.TransformerEncoder:
    config = bert.config
    sizes = config.hidden_size, config.num_attention_heads, config.intermediate_size
    layer = nn.TransformerEncoderLayer(
        *sizes, activation="gelu", layer_norm_eps=config.layer_norm_eps, batch_first=True
    )
    encoder = nn.TransformerEncoder(layer, config.num_hidden_layers)
    for ours, theirs in zip(encoder.layers, bert.encoder.layer, strict=True):
        source, state = theirs.state_dict(), {}
        for kind in "weight", "bias":
            state |= {f"{name}.{kind}": source[f"{bert_name}.{kind}"] for name, bert_name in CHILDREN.items()}
            projections = [source[f"attention.self.{name}.{kind}"] for name in ("query", "key", "value")]
            state[f"self_attn.in_proj_{kind}"] = torch.cat(projections)
        ours.load_state_dict(state)
    return encoder.eval()


def pool(hidden: Tensor, real: Tensor) -> Tensor:
    """The mean over each sentence's real tokens, at unit length."""
    return F.normalize((hidden * real[..., None]).sum(1), dim=-1)


@torch.no_grad()
def main(backend: str = "triton") -> float:
    """Print the sentences' similarities, and return the largest difference from the original model."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bert = AutoModel.from_pretrained(MODEL).to(device)
    batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt").to(device)
    real = batch.attention_mask.bool()

    encoder = ff.fuse(stock_encoder(bert).to(device))
    with ff.backend(backend), ff.record_paths() as paths:
        hidden = encoder(bert.embeddings(batch.input_ids), src_key_padding_mask=~real)

    embeddings, original = pool(hidden, real), bert(**batch).last_hidden_state
    difference = torch.cat([(hidden - original)[real], embeddings - pool(original, real)]).abs().max().item()
    for sentence, similarity in zip(SENTENCES, (embeddings @ embeddings[0]).tolist(), strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    for op, backend, reason in dict.fromkeys(paths):
        print(f"{op} ran on {backend}", reason and f"({reason})")
    print(f"Largest difference from the original model, in any token or embedding: {difference:.1e}")
    return difference


if __name__ == "__main__":
    typer.run(main)
