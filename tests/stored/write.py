"""Writes the files that `test_stored.py` opens. Run it with a release installed: `python write.py FOLDER`.

The folder's `results.json` comes from that release's `fusedformer bench add-norm --quick --json`, and `tiles.toml` is
part of its `kernels/tables/sm_90.toml`.
"""

import copy
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import fusedformer as ff
from fusedformer.models import CausalLM, Config, Encoder, Seq2SeqLM


@torch.no_grad()
def with_answer(model, *args, **kwargs):
    return {"model": model.eval(), "args": args, "kwargs": kwargs, "answer": model(*args, **kwargs)}


def main(folder):
    torch.manual_seed(0)
    x, tokens, padding = torch.randn(2, 5, 8), torch.randint(1, 11, (2, 5)), torch.arange(5) >= torch.tensor([[5], [3]])
    sizes = {"d_model": 8, "nhead": 2, "dim_feedforward": 8, "batch_first": True}
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(**sizes), 2)
    transformer = ff.fuse(nn.Transformer(num_encoder_layers=1, num_decoder_layers=1, **sizes), drop_padding=True)
    paddings = {f"{side}_key_padding_mask": padding for side in ("src", "tgt", "memory")}
    llama = Config(11, 8, 2, 1, 8, num_kv_heads=1, norm="rms", gated=True, positions="rotary", num_experts=2)
    models = {
        "encoder": with_answer(ff.fuse(encoder, drop_padding=True, cuda_graphs=True), x, src_key_padding_mask=padding),
        "transformer": with_answer(transformer, x, x, **paddings),
        "Encoder": with_answer(Encoder(Config(11, 8, 2, 1, 8, positions="learned", max_length=8)), tokens, padding),
        "CausalLM": with_answer(CausalLM(llama), tokens, padding),
        "Seq2SeqLM": with_answer(Seq2SeqLM(Config(11, 8, 2, 1, 8, norm_first=False)), tokens, tokens, padding, padding),
    }
    torch.save(models, folder / "models.pt")
    own = {name: case["model"].state_dict() for name, case in models.items() if name[0].isupper()}
    torch.save(own, folder / "weights.pt")

    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 1}
    bert = transformers.BertModel(transformers.BertConfig(**sizes, max_position_embeddings=8)).eval()
    llama = transformers.LlamaModel(transformers.LlamaConfig(**sizes, use_cache=False)).eval()
    pairs = [(bert, ff.fuse(copy.deepcopy(bert), drop_padding=True)), (llama, ff.fuse(copy.deepcopy(llama)))]
    torch.save([stock for stock, _ in pairs], folder / "huggingface-stock.pt")
    torch.save([fused for _, fused in pairs], folder / "huggingface.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
