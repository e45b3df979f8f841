"""Attention on paged caches: each way of looking pages up, for a batch and for packed queries."""

import torch

import fusedformer as ff
from compile.cases_attention import lengths, meta
from fusedformer.flash_attn import flash_attn_with_kvcache


def call(
    page_size, queries=1, *, documents=0, dim=128, heads=8, width=40, dtype=torch.bfloat16, window=None, **options
):
    k, v = meta(500, 2, page_size, 2, dim, dtype=dtype).transpose(2, 3).unbind(1)
    if documents:
        mask = ff.Mask(
            causal=True, window=window, cu_seqlens=lengths(documents + 1), cu_seqlens_k=lengths(documents + 1)
        )
    else:
        mask = ff.Mask(key_lengths=lengths())
    table = meta(documents or 2, width, dtype=torch.int32 if page_size == 16 else torch.int64)
    ff.attention(
        meta(1 if documents else 2, heads, queries, dim, dtype=dtype), k, v, mask, block_table=table, **options
    )


def flash_step(page_size, **options):
    caches, (k, v), (cos, sin) = meta(2, 50, page_size, 2, 128), meta(2, 2, 1, 2, 128), meta(2, 4096, 48)
    flash_attn_with_kvcache(meta(2, 1, 8, 128), *caches, k, v, cos, sin, lengths(), **options)


CASES = {
    "flash-attn's step, left padding": lambda: flash_step(3001, cache_leftpad=lengths()),
    "flash-attn's step, pages": lambda: flash_step(16, block_table=meta(2, 40, dtype=torch.int32)),
    "decoding, pages of 16": lambda: call(16),
    "decoding, pages of 256": lambda: call(256, dim=64),
    "packed, pages of 16": lambda: call(16, 2001, documents=9),
    "packed, odd pages, window": lambda: call(17, 2001, documents=9, heads=6, window=(100, 0)),
    "packed, score features": lambda: call(
        48, 200, documents=9, dim=64, softcap=30.0, sinks=meta(8), alibi_slopes=meta(8)
    ),
    "packed, dim 256": lambda: call(32, 2001, documents=9, dim=256, softcap=30.0),
    "packed, soft cap, dim 128": lambda: call(16, 2001, documents=9, window=(100, 0), softcap=30.0),
    "packed, float32": lambda: call(32, 2001, documents=9, dim=64, dtype=torch.float32),
}
PORTABLE = ["packed, dim 256"]
